"""`backend="host"`: a simulated device over real host memory, which needs no GPU.

It keeps the driver's rules, with queued streams, events, graphs and pages that alias. So all the
code above it runs unchanged, and a test sees a broken mechanism as wrong bytes.
"""
