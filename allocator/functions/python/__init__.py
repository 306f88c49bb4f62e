"""Proves that the Python state which a function read is unchanged, and finds its effects.

A run can use only what it has fetched, and every fetched value is compared, opened, trusted or
refused. A list of what is unsafe would never be complete, so whatever is not understood refuses.

`_tracer` reports instructions and attribute reads, `_recorder` fetches the same values, `_reads`
gives each its guards, and `trust.py` lists the code that is not traced. `effects.py` finds what the
run has changed, `additions.py` follows its counters and logs, and `watch.py` judges it.

Simpler means do not suffice:

- Comparing two runs takes state that changes later, or seldom, for a constant.
- `sys.setprofile`, and the call events of `sys.monitoring`, miss `ctypes`, iterators and
  `partial(time.time)`.
- Dict watchers cover no lists, cells or NumPy data.
- A hook for stores would change `tp_setattro`, which makes `object.__setattr__` raise. So the
  objects that hold state are compared with copies.
"""
