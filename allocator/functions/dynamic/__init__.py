"""Arguments whose values change without a new graph.

A dynamic scalar is a `Scalar` in the capture. Its arithmetic is recorded, and each replay repeats
that on the host. A value that a kernel needs goes into a table in device memory, which a small
kernel fills before the launch. A view at a dynamic index is one more stand-in (`moving_views.py`).
"""
