# cython: binding=False
"""Walks the Python stack without adding a frame to it."""

cdef extern from "Python.h":
    """
    #define CODE_OF_FRAME(frame) ((PyObject*)PyFrame_GetCode((PyFrameObject*)(frame)))
    """
    void* PyEval_GetFrame()
    object code_of "CODE_OF_FRAME"(object)  # Unlike `f_code`, this runs no audit hooks.

# Whose code a file has. A library is CuPy, NumPy or the like, or is compiled.
cpdef enum Origin:
    OURS
    LIBRARY
    PACKAGE
    USER


def innermost(is_wanted, str last_file):
    """The file, line and function of the first frame whose file is wanted, or None."""
    cdef void* first = PyEval_GetFrame()
    frame = <object>first if first else None
    while frame is not None and (filename := code_of(frame).co_filename) != last_file:
        if is_wanted(filename):
            return filename, frame.f_lineno or 0, code_of(frame).co_name
        frame = frame.f_back
    return None


def trail(origin_of):
    """The file, line and function of each frame that can matter to a message, innermost first.

    It ends with the first frame of the user's. Of other packages' frames it has only the first,
    since a line number takes long to find and their stacks can be deep.
    """
    cdef void* first = PyEval_GetFrame()
    cdef bint has_package = False
    cdef int origin = OURS
    frame, found = (<object>first if first else None), []
    while frame is not None and origin != USER:
        code = code_of(frame)
        origin = origin_of(code.co_filename)
        if origin != OURS and not (origin == PACKAGE and has_package):
            found.append((code.co_filename, frame.f_lineno or 0, code.co_name))
        has_package |= origin == PACKAGE
        frame = frame.f_back
    return found
