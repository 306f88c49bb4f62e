"""Arguments whose values change without a new graph."""
