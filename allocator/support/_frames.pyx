# cython: binding=False
"""Walks the Python stack without adding a frame to it."""

cdef extern from "Python.h":
    void* PyEval_GetFrame()


def innermost(is_wanted, str last_file):
    """The file, line and function of the first frame whose file is wanted, or None."""
    cdef void* first = PyEval_GetFrame()
    frame = <object>first if first else None
    while frame is not None and (filename := frame.f_code.co_filename) != last_file:
        if is_wanted(filename):
            return filename, frame.f_lineno or 0, frame.f_code.co_name
        frame = frame.f_back
    return None
