"""The driver's graph calls that are made for every node, or for every allocation in a capture."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

ctypedef int (*GetCaptureInfo)(uintptr_t, int*, uint64_t*, uintptr_t*, uintptr_t**,
                               size_t*) noexcept nogil
ctypedef int (*GetCaptureEdges)(uintptr_t, int*, uint64_t*, uintptr_t*, uintptr_t**, uint64_t**,
                                size_t*) noexcept nogil
ctypedef int (*GetEdges)(uintptr_t, uintptr_t*, uint64_t*, size_t*) noexcept nogil
ctypedef int (*GetList)(uintptr_t, uintptr_t*, size_t*) noexcept nogil
ctypedef int (*GetValue)(uintptr_t, void*) noexcept nogil
ctypedef int (*GetParamInfo)(uintptr_t, size_t, size_t*, size_t*) noexcept nogil

# CUDA_KERNEL_NODE_PARAMS_v2
cdef struct KernelParams:
    uintptr_t function
    unsigned shape[7]
    char** arguments
    void** extra
    uintptr_t kernel
    uintptr_t context

cdef enum:
    INVALID_VALUE = 1
    CAPTURE_ACTIVE = 1
    BUFFER_POINTER = 1
    BUFFER_SIZE = 2

cdef enum:
    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    CHILD_GRAPH = 4
    # The kinds up to this one, other than those above, touch no memory of ours: host functions,
    # empty nodes, events, semaphores, and the driver's own allocations.
    MEM_FREE = 11

# With the version of CUDA whose signature is used.
FUNCTIONS = [(name, 12000) for name in (
    "cuStreamGetCaptureInfo", "cuGraphGetNodes", "cuGraphNodeGetDependencies", "cuGraphNodeGetType",
    "cuGraphKernelNodeGetParams", "cuGraphMemcpyNodeGetParams", "cuGraphMemsetNodeGetParams",
    "cuGraphChildGraphNodeGetGraph",
)]
FUNCTIONS += [("cuFuncGetParamInfo", 12040), ("cuKernelGetParamInfo", 12040)]
# The older forms of these two fail on an edge with data, as a programmatic dependent launch makes.
WITH_EDGE_DATA = [("cuStreamGetCaptureInfo", 12030), ("cuGraphNodeGetDependencies", 12030)]

# A word at an odd offset is nearly always parts of two others, so it must also be this high.
cdef uint64_t lowest_address = <uint64_t>1 << 46


cdef int check(int status, str function) except -1:
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return 0


cdef int add_addresses(set found, const char* data, size_t size, size_t step) except -1:
    """Add the words that could be addresses. A packed struct can have one at any offset."""
    cdef uint64_t word
    cdef size_t i = 0
    while i + 8 <= size:
        memcpy(&word, data + i, 8)
        if (lowest_address <= word and not word >> 48 if i % 8
                else word >> 20 and not word >> 57):
            found.add(word)
        i += step
    return 0


cdef bint is_indexer(const char* data, size_t size) noexcept:
    """CuPy's CIndexer is a size, a shape, and as many words again of whatever was in its heap."""
    cdef uint64_t word, product = 1
    cdef size_t axis
    if size < 24 or size % 16 != 8:
        return False
    for axis in range(size // 16):
        memcpy(&word, data + 8 + 8 * axis, 8)
        product *= word
    memcpy(&word, data, 8)
    return word == product


cdef bytes packed_arguments(KernelParams* params):
    """Those of a kernel that was launched with one buffer in place of a list."""
    cdef char* buffer = NULL
    cdef size_t i = 0, size = 0
    while params.extra and params.extra[i]:
        if <uintptr_t>params.extra[i] == BUFFER_POINTER:
            buffer = <char*>params.extra[i + 1]
        elif <uintptr_t>params.extra[i] == BUFFER_SIZE:
            size = (<size_t*>params.extra[i + 1])[0]
        i += 2
    return buffer[:size] if buffer else b""


cdef class NodeWalker:
    """Reads graphs through the addresses of the driver's functions."""

    cdef readonly dict functions
    cdef GetCaptureInfo get_capture_info
    cdef GetCaptureEdges get_capture_edges
    cdef GetEdges get_edges

    def __init__(self, address_of):
        """`address_of(name, version)` finds a function, or gives 0 if the driver lacks it."""
        self.functions = {name: address_of(name, version) for name, version in FUNCTIONS}
        self.get_capture_info = <GetCaptureInfo>self.function("cuStreamGetCaptureInfo")
        self.get_capture_edges = <GetCaptureEdges><uintptr_t>address_of(*WITH_EDGE_DATA[0])
        self.get_edges = <GetEdges><uintptr_t>address_of(*WITH_EDGE_DATA[1])

    def note_address(self, uint64_t address):
        """The allocator has memory here."""
        global lowest_address
        lowest_address = min(lowest_address, address)

    cdef uintptr_t function(self, str name) except 0:
        if not self.functions[name]:
            raise RuntimeError(f"this CUDA driver has no {name}")
        return self.functions[name]

    cdef object value(self, str name, uintptr_t node, void* out):
        check((<GetValue>self.function(name))(node, out), name)

    cdef list handles(self, str name, uintptr_t owner, GetEdges with_edges):
        """Call `with_edges` in place of the named function, unless it is NULL."""
        cdef GetList get = <GetList>self.function(name)
        cdef size_t i, count = 0
        check(with_edges(owner, NULL, NULL, &count) if with_edges else get(owner, NULL, &count),
              name)
        if not count:
            return []
        cdef uintptr_t* found = <uintptr_t*>calloc(2 * count, sizeof(uint64_t))
        if not found:
            raise MemoryError
        try:
            check(with_edges(owner, found, <uint64_t*>found + count, &count) if with_edges
                  else get(owner, found, &count), name)
            return [found[i] for i in range(count)]
        finally:
            free(found)

    def capture_of(self, uintptr_t stream):
        cdef int status = 0
        cdef uint64_t capture = 0
        cdef uintptr_t graph = 0
        if stream <= 1:
            return None
        check(self.get_capture_info(stream, &status, &capture, &graph, NULL, NULL),
              "cuStreamGetCaptureInfo")
        if not status:
            return None
        return (capture, graph) if status == CAPTURE_ACTIVE else (0, None)

    def frontier(self, uintptr_t stream):
        cdef int status = 0
        cdef uintptr_t* nodes = NULL
        cdef size_t i, count = 0
        cdef uint64_t* edges = NULL
        check(self.get_capture_edges(stream, &status, NULL, NULL, &nodes, &edges, &count)
              if self.get_capture_edges
              else self.get_capture_info(stream, &status, NULL, NULL, &nodes, &count),
              "cuStreamGetCaptureInfo")
        return [nodes[i] for i in range(count if status == CAPTURE_ACTIVE else 0)]

    def nodes(self, uintptr_t graph):
        return self.handles("cuGraphGetNodes", graph, NULL)

    def count_nodes(self, uintptr_t graph):
        cdef size_t count = 0
        check((<GetList>self.function("cuGraphGetNodes"))(graph, NULL, &count), "cuGraphGetNodes")
        return count

    def dependencies(self, uintptr_t node):
        """A programmatic edge counts too: its kernel waits before it touches the other's data."""
        return self.handles("cuGraphNodeGetDependencies", node, self.get_edges)

    def walk(self, nodes, set found, list leaves, set doubtful=None):
        """Add the nodes' possible addresses to `found`. A RuntimeError says why it stopped short.

        Unless it is None, `leaves` gets each kernel, copy and memset as (node, kind, arguments).
        Unless it is None, `doubtful` gets those in an argument with an indexer's layout instead.
        """
        cdef char[512] raw
        cdef uintptr_t child = 0
        cdef int kind = 0
        layouts = {}
        doubtful = found if doubtful is None else doubtful
        for node in nodes:
            arguments = None if leaves is None else []
            self.value("cuGraphNodeGetType", node, &kind)
            if kind == KERNEL:
                self.read_kernel(node, found, doubtful, arguments, layouts)
            elif kind == MEMCPY or kind == MEMSET:
                memset(raw, 0, sizeof(raw))
                self.value("cuGraphMemcpyNodeGetParams" if kind == MEMCPY
                           else "cuGraphMemsetNodeGetParams", node, raw)
                add_addresses(found, raw, sizeof(raw), 8)
            elif kind == CHILD_GRAPH:
                self.value("cuGraphChildGraphNodeGetGraph", node, &child)
                self.walk(self.nodes(child), found, leaves, doubtful)
            elif kind > MEM_FREE:
                raise RuntimeError(f"a node of CUgraphNodeType {kind} cannot be read")
            if leaves is not None and kind <= MEMSET:
                leaves.append((node, kind, arguments))

    cdef object read_kernel(self, uintptr_t node, set found, set doubtful, list arguments,
                            dict layouts):
        cdef KernelParams params
        cdef size_t i, length
        memset(&params, 0, sizeof(params))
        self.value("cuGraphKernelNodeGetParams", node, &params)
        if not params.arguments:
            packed = packed_arguments(&params)
            add_addresses(found, packed, len(packed), 1)
            return arguments is None or arguments.append(packed)
        key = params.function or params.kernel
        if key not in layouts:
            layouts[key] = self.layout(&params)
        for i, length in enumerate(<list>layouts[key]):
            add_addresses(doubtful if is_indexer(params.arguments[i], length) else found,
                          params.arguments[i], length, 1)
            if arguments is not None:
                arguments.append(params.arguments[i][:length])

    cdef list layout(self, KernelParams* params):
        """The size of each of the kernel's parameters."""
        cdef str name = "cuFuncGetParamInfo" if params.function else "cuKernelGetParamInfo"
        cdef uintptr_t kernel = params.function or params.kernel
        cdef GetParamInfo get = <GetParamInfo>self.function(name)
        cdef size_t offset = 0, size = 0
        cdef int status
        found = []
        while True:
            status = get(kernel, len(found), &offset, &size)
            if status == INVALID_VALUE:  # There is no other way to learn their number.
                return found
            check(status, name)
            found.append(size)
