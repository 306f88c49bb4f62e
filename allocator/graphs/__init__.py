"""Captures, the memory that they freeze, and the pools that they share. Start at `record.py`."""
