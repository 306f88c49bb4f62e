"""The compiled best-fit heap. It deals in offsets, and never calls a driver or Python."""
