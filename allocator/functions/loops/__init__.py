"""`scan`, `while_loop` and `cond`.

A scan's graph finds its slices through cursors in device memory, which its last node advances.

The body of a loop or a branch is captured as a graph of its own, on another stream of the same
capture, and only then put into a conditional node. So it has its own branch of memory, its nodes
can be scanned and patched, and a watch of its own can undo its Python. It can also be given up for
a test by the host, with nothing lost.
"""
