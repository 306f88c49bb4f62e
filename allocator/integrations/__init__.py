"""Connects other libraries, and other processes, to the allocator.

- `torch/` and `rmm` serve libraries that call C functions on any thread and without the GIL. They
  share `_external` for hits and frees, and `client` for misses.
- `numba` is a memory manager for Numba, which calls it in Python.
- `dask` installs an allocator on every worker of a cluster.
- `sharing/` lets another process open an array.
- `pytest` runs any test suite under the allocator.

`import allocator` imports none of those libraries, and none of the code is built against them.
"""
