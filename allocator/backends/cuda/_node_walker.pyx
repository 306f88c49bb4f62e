"""The driver's graph calls that are made for every node, or for every allocation in a capture."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset, strstr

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

# One side of a CUDA_MEMCPY3D, which begins with its source and then its target.
cdef struct CopySide:
    size_t position[4]
    int memory_type
    uintptr_t host, device, array, reserved
    size_t pitch, height

# CUDA_RESOURCE_DESC. The sizes are (bytes) for linear memory, and (width, height, pitch) for rows.
cdef struct Resource:
    int kind
    uint64_t address
    unsigned format, channels
    size_t sizes[3]
    char reserved[128]

ctypedef int (*GetResource)(Resource*, uint64_t) noexcept nogil
ctypedef int (*GetName)(const char**, uintptr_t) noexcept nogil

cdef enum:
    CUDA_ARRAY = 3  # CUmemorytype
    LINEAR = 2  # CUresourcetype
    PITCH_2D = 3
    RECENT_WORDS = 64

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
    "cuGraphChildGraphNodeGetGraph", "cuTexObjectGetResourceDesc", "cuSurfObjectGetResourceDesc",
)]
FUNCTIONS += [("cuFuncGetParamInfo", 12040), ("cuKernelGetParamInfo", 12040)]
FUNCTIONS += [("cuFuncGetName", 12030), ("cuKernelGetName", 12030)]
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


cdef class Scan:
    """What walks over some nodes have found."""

    cdef readonly set addresses  # The words that could be addresses.
    cdef readonly set doubtful  # Those in an argument that has an indexer's layout.
    cdef readonly set arrays  # The handles of the CUDA arrays that copies use.
    cdef readonly set collective  # The collectives' addresses, or None if there is no such kernel.
    cdef readonly list leaves  # Each kernel, copy and memset as (node, kind, arguments), if wanted.
    cdef set small_words  # These could be the handles of textures or surfaces.
    cdef uint64_t recent[RECENT_WORDS]  # Most small words repeat, and this saves adding them again.
    cdef dict kernels  # By function, its parameters' sizes and whether it is a collective.

    def __init__(self, *, bint with_leaves=False):
        self.addresses, self.doubtful, self.arrays, self.small_words = set(), set(), set(), set()
        self.leaves, self.kernels = [] if with_leaves else None, {}

    cdef int add_argument(self, const char* data, size_t size, bint is_collective) except -1:
        cdef uint64_t word
        cdef size_t i = 0
        add_addresses(self.doubtful if is_indexer(data, size) else self.addresses, data, size, 1)
        if is_collective:
            add_addresses(self.collective, data, size, 1)
        # No argument can be left out: a struct that ends with a handle can look like an array.
        while i + 8 <= size:
            memcpy(&word, data + i, 8)
            if word and not word >> 32 and self.recent[word % (RECENT_WORDS - 3)] != word:
                self.recent[word % (RECENT_WORDS - 3)] = word
                self.small_words.add(word)
            i += 1
        return 0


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

    def walk(self, nodes, Scan scan not None):
        """Add what the nodes name to the scan. A RuntimeError says why it stopped short."""
        cdef uint64_t[64] raw
        cdef CopySide* sides = <CopySide*>raw
        cdef uintptr_t child = 0
        cdef int side, kind = 0
        for node in nodes:
            arguments = None if scan.leaves is None else []
            self.value("cuGraphNodeGetType", node, &kind)
            if kind == KERNEL:
                self.read_kernel(node, scan, arguments)
            elif kind == MEMCPY or kind == MEMSET:
                memset(raw, 0, sizeof(raw))
                self.value("cuGraphMemcpyNodeGetParams" if kind == MEMCPY
                           else "cuGraphMemsetNodeGetParams", node, raw)
                add_addresses(scan.addresses, <char*>raw, sizeof(raw), 8)
                for side in range(2):
                    if kind == MEMCPY and sides[side].memory_type == CUDA_ARRAY:
                        scan.arrays.add(sides[side].array)
            elif kind == CHILD_GRAPH:
                self.value("cuGraphChildGraphNodeGetGraph", node, &child)
                self.walk(self.nodes(child), scan)
            elif kind > MEM_FREE:
                raise RuntimeError(f"a node of CUgraphNodeType {kind} cannot be read")
            if scan.leaves is not None and kind <= MEMSET:
                scan.leaves.append((node, kind, arguments))

    def textures(self, Scan scan not None):
        """The live textures and surfaces that the kernels may be given, and the memory behind them.

        That is a set of handles, and a list with the start and end of each that is linear memory. A
        handle is a small number, so any bytes that happen to equal one count too.
        """
        cdef GetResource get_texture = <GetResource>self.function("cuTexObjectGetResourceDesc")
        cdef GetResource get_surface = <GetResource>self.function("cuSurfObjectGetResourceDesc")
        cdef Resource found
        cdef uint64_t word
        handles, spans = set(), []
        for word in scan.small_words:
            if not get_surface(&found, word):
                handles.add(word)
            if not get_texture(&found, word):
                handles.add(word)
                if found.kind == LINEAR:
                    spans.append((found.address, found.address + found.sizes[0]))
                elif found.kind == PITCH_2D:
                    spans.append((found.address, found.address + found.sizes[1] * found.sizes[2]))
        return handles, spans

    cdef object read_kernel(self, uintptr_t node, Scan scan, list arguments):
        cdef KernelParams params
        cdef size_t i, length
        memset(&params, 0, sizeof(params))
        self.value("cuGraphKernelNodeGetParams", node, &params)
        key = params.function or params.kernel
        if key not in scan.kernels:
            sizes = self.layout(&params) if params.arguments else None
            scan.kernels[key] = sizes, self.is_collective(&params)
        sizes, is_collective = <tuple>scan.kernels[key]
        if is_collective and scan.collective is None:
            scan.collective = set()
        if not params.arguments:
            packed = packed_arguments(&params)
            scan.add_argument(packed, len(packed), is_collective)
            return arguments is None or arguments.append(packed)
        for i, length in enumerate(<list>sizes or self.layout(&params)):
            scan.add_argument(params.arguments[i], length, is_collective)
            if arguments is not None:
                arguments.append(params.arguments[i][:length])

    cdef bint is_collective(self, KernelParams* params) except -1:
        """NCCL and NVSHMEM put their own names in those of their kernels."""
        cdef str function = "cuFuncGetName" if params.function else "cuKernelGetName"
        cdef const char* name = NULL
        check((<GetName>self.function(function))(&name, params.function or params.kernel), function)
        return strstr(name, b"nccl") != NULL or strstr(name, b"nvshmem") != NULL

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
