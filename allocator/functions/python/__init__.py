"""Proves that the Python state which a function read is unchanged, and finds its effects."""
