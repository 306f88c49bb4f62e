cdef int tags_alive  # While this is 0, no thread or task has a tag. Reading it needs no GIL.

cpdef object current_tag()
