"""`backend="host"`: a simulated device over real host memory, which needs no GPU."""
