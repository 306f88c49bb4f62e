"""Captures, the memory that they freeze, and the pools that they share.

`record.py` describes the life of a graph. `allocator.capture` enters it from `api.py`, and CuPy's
`begin_capture` from `foreign.py`.
"""
