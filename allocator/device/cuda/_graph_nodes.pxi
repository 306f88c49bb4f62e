# Scans a graph's nodes for the memory that they use, and points its kernels at other memory.
#
# CUDA does not say which of a kernel's arguments are pointers. So the scan is conservative, as a
# garbage collector for C is: any eight bytes of an argument that could be an address count as one.
# A false address only keeps a block frozen for longer, whereas a missed one would let the graph
# write to memory that has been reused. So a node that cannot be scanned raises RuntimeError, and is
# never skipped. The caller then freezes every live block.
#
# `NodeWalker` makes the driver calls that are needed for every node, or for every allocation in a
# capture, and collects what it finds in a `Scan`. `NodePatcher` rewrites addresses in the kernels
# of an executable before a launch.
#
# There is no lock here. A `Scan` or a `NodePatcher` must be used by one thread at a time, and the
# GIL guards `lowest_address`.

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

cdef enum:
    CUDA_ARRAY = 3  # CUmemorytype
    LINEAR = 2  # CUresourcetype
    PITCH_2D = 3
    RECENT_WORDS = 64

cdef enum:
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

cdef enum Listing:
    NODES_OF_GRAPH
    DEPENDENCIES_OF_NODE

# A word at an unaligned offset is nearly always parts of two others. So it counts as an address
# only from this value up, which `note_address` keeps at or below all of the allocator's memory.
cdef uint64_t lowest_address = <uint64_t>1 << 46


cdef int require(bint is_present, str function) except -1:
    if not is_present:
        raise RuntimeError(f"this CUDA driver has no {function}")
    return 0


cdef int add_addresses(set found, const char* data, size_t size, size_t step) except -1:
    """Add to `found` the words that could be addresses. A packed struct can have one anywhere."""
    cdef uint64_t word
    cdef size_t i = 0
    while i + 8 <= size:
        memcpy(&word, data + i, 8)
        if (lowest_address <= word and not word >> 48 if i % 8
                else word >> 20 and not word >> 57):
            found.add(word)
        i += step
    return 0


cdef bint has_size_and_shape(const char* data, size_t rank) noexcept:
    """Say whether the first word is not 0, and is the product of the `rank` words after it."""
    cdef uint64_t word, product = 1
    cdef size_t axis
    for axis in range(rank):
        memcpy(&word, data + 8 + 8 * axis, 8)
        product *= word
    memcpy(&word, data, 8)
    return word != 0 and word == product


cdef bint is_array(const char* data, size_t size) noexcept:
    """Say whether an argument looks like CuPy's CArray: a pointer, size, shape and strides."""
    return size >= 32 and size % 16 == 0 and has_size_and_shape(data + 8, size // 16 - 1)


cdef bint is_indexer(const char* data, size_t size) noexcept:
    """Say whether an argument has the layout of CuPy's CIndexer.

    That is a size, a shape, and as many words again of whatever was in CuPy's heap. Another struct
    with real pointers can look the same, so this counts only in a kernel that takes a CArray too.
    """
    return size >= 24 and size % 16 == 8 and has_size_and_shape(data, size // 16)


cdef bytes packed_arguments(KernelParams* params):
    """Return the arguments of a kernel that was launched with one buffer in place of a list."""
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
    """Collects what `NodeWalker.walk` finds in the nodes of a graph."""

    cdef readonly set addresses  # The words that could be addresses.
    cdef readonly set doubtful  # Such words from the indexers of CuPy's kernels.
    cdef readonly set arrays  # The handles of the CUDA arrays that copies use.
    cdef readonly set collective  # The collectives' addresses, or None if there is no such kernel.
    cdef readonly list leaves  # Each kernel, copy and memset as (node, kind, arguments), if wanted.
    cdef set small_words  # The words that could be the handles of textures or surfaces.
    cdef uint64_t recent[RECENT_WORDS]  # Most small words repeat, and this saves adding them again.
    cdef dict kernels  # The sizes of each function's parameters, and whether it is a collective.

    def __init__(self, *, bint with_leaves=False):
        self.addresses, self.doubtful, self.arrays, self.small_words = set(), set(), set(), set()
        self.leaves, self.kernels = [] if with_leaves else None, {}

    cdef int add_argument(self, const char* data, size_t size, bint is_collective,
                          bint is_doubtful) except -1:
        cdef uint64_t word
        cdef size_t i = 0
        add_addresses(self.doubtful if is_doubtful else self.addresses, data, size, 1)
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
    """Lists and scans the nodes of graphs and of open captures."""

    cdef Driver driver

    def __init__(self, DriverTable table not None):
        self.driver = table.functions
        require(self.driver.cuStreamGetCaptureInfo != NULL, "cuStreamGetCaptureInfo")

    def note_address(self, uint64_t address):
        """Note that the allocator has memory at this address, so that no scan dismisses it."""
        global lowest_address
        lowest_address = min(lowest_address, address)

    cdef int get_handles(self, Listing listing, uintptr_t owner, uintptr_t* nodes,
                         size_t* count) except -1:
        """List a graph's nodes or a node's dependencies, or only count them if `nodes` is NULL.

        `nodes` must have room for `count` handles, and then for as many words of edge data.
        """
        cdef uint64_t* edges = <uint64_t*>nodes + count[0] if nodes else <uint64_t*>NULL
        cdef int status
        if listing == NODES_OF_GRAPH:
            return check(self.driver.cuGraphGetNodes(owner, nodes, count), "cuGraphGetNodes")
        if self.driver.cuGraphNodeGetDependencies_v2:
            status = self.driver.cuGraphNodeGetDependencies_v2(owner, nodes, edges, count)
        else:
            status = self.driver.cuGraphNodeGetDependencies(owner, nodes, count)
        return check(status, "cuGraphNodeGetDependencies")

    cdef list handles(self, Listing listing, uintptr_t owner):
        cdef size_t i, count = 0
        self.get_handles(listing, owner, NULL, &count)
        if not count:
            return []
        cdef uintptr_t* found = <uintptr_t*>calloc(2 * count, sizeof(uint64_t))
        if not found:
            raise MemoryError
        try:
            self.get_handles(listing, owner, found, &count)
            return [found[i] for i in range(count)]
        finally:
            free(found)

    def capture_of(self, uintptr_t stream):
        """Return the id and the graph of a stream's capture, or None if it is not capturing.

        A capture that has been invalidated gives (0, None).
        """
        cdef int status = 0
        cdef uint64_t capture = 0
        cdef uintptr_t graph = 0
        if stream <= 1:
            return None
        check(self.driver.cuStreamGetCaptureInfo(stream, &status, &capture, &graph, NULL, NULL),
              "cuStreamGetCaptureInfo")
        if not status:
            return None
        return (capture, graph) if status == CAPTURE_ACTIVE else (0, None)

    def frontier(self, uintptr_t stream):
        """Return the nodes on which the next node that the stream captures will depend."""
        cdef int status = 0
        cdef uintptr_t* nodes = NULL
        cdef size_t i, count = 0
        cdef uint64_t* edges = NULL
        cdef int error
        if self.driver.cuStreamGetCaptureInfo_v3:
            error = self.driver.cuStreamGetCaptureInfo_v3(
                stream, &status, NULL, NULL, &nodes, &edges, &count)
        else:
            error = self.driver.cuStreamGetCaptureInfo(stream, &status, NULL, NULL, &nodes, &count)
        check(error, "cuStreamGetCaptureInfo")
        return [nodes[i] for i in range(count if status == CAPTURE_ACTIVE else 0)]

    def nodes(self, uintptr_t graph):
        return self.handles(NODES_OF_GRAPH, graph)

    def count_nodes(self, uintptr_t graph):
        cdef size_t count = 0
        self.get_handles(NODES_OF_GRAPH, graph, NULL, &count)
        return count

    def dependencies(self, uintptr_t node):
        """Return the nodes on which a node depends.

        A programmatic edge counts too, since its kernel waits before it touches the other's data.
        """
        return self.handles(DEPENDENCIES_OF_NODE, node)

    def walk(self, nodes, Scan scan not None):
        """Add what the nodes name to the scan, or raise RuntimeError at one that cannot be read."""
        cdef uint64_t[64] raw
        cdef CopySide* sides = <CopySide*>raw
        cdef uintptr_t child = 0
        cdef int side, kind = 0
        for node in nodes:
            arguments = None if scan.leaves is None else []
            check(self.driver.cuGraphNodeGetType(node, &kind), "cuGraphNodeGetType")
            if kind == KERNEL:
                self.read_kernel(node, scan, arguments)
            elif kind == MEMCPY or kind == MEMSET:
                memset(raw, 0, sizeof(raw))
                if kind == MEMCPY:
                    check(self.driver.cuGraphMemcpyNodeGetParams(node, raw),
                          "cuGraphMemcpyNodeGetParams")
                else:
                    check(self.driver.cuGraphMemsetNodeGetParams(node, raw),
                          "cuGraphMemsetNodeGetParams")
                add_addresses(scan.addresses, <char*>raw, sizeof(raw), 8)
                for side in range(2):
                    if kind == MEMCPY and sides[side].memory_type == CUDA_ARRAY:
                        scan.arrays.add(sides[side].array)
            elif kind == CHILD_GRAPH:
                check(self.driver.cuGraphChildGraphNodeGetGraph(node, &child),
                      "cuGraphChildGraphNodeGetGraph")
                self.walk(self.nodes(child), scan)
            elif kind > MEM_FREE:
                raise RuntimeError(f"a node of CUgraphNodeType {kind} cannot be read")
            if scan.leaves is not None and kind <= MEMSET:
                scan.leaves.append((node, kind, arguments))

    def textures(self, Scan scan not None):
        """Return the live textures and surfaces that the kernels may use, and their memory.

        The result is a set of handles, and a list with the start and end of each texture that is
        over linear memory. A handle is a small number, so any bytes that happen to equal one count
        too.
        """
        cdef Resource found
        cdef uint64_t word
        handles, spans = set(), []
        for word in scan.small_words:
            if not self.driver.cuSurfObjectGetResourceDesc(&found, word):
                handles.add(word)
            if not self.driver.cuTexObjectGetResourceDesc(&found, word):
                handles.add(word)
                if found.kind == LINEAR:
                    spans.append((found.address, found.address + found.sizes[0]))
                elif found.kind == PITCH_2D:
                    spans.append((found.address, found.address + found.sizes[1] * found.sizes[2]))
        return handles, spans

    cdef object read_kernel(self, uintptr_t node, Scan scan, list arguments):
        """Add a kernel node's arguments to the scan, and to `arguments` unless that is None."""
        cdef KernelParams params
        cdef size_t i, length
        cdef list lengths
        cdef bint is_doubtful, takes_array = False
        memset(&params, 0, sizeof(params))
        check(self.driver.cuGraphKernelNodeGetParams(node, &params), "cuGraphKernelNodeGetParams")
        key = params.function or params.kernel
        if key not in scan.kernels:
            sizes = self.layout(&params) if params.arguments else None
            scan.kernels[key] = sizes, self.is_collective(&params)
        sizes, is_collective = <tuple>scan.kernels[key]
        if is_collective and scan.collective is None:
            scan.collective = set()
        if not params.arguments:
            packed = packed_arguments(&params)
            scan.add_argument(packed, len(packed), is_collective, False)
            return arguments is None or arguments.append(packed)
        lengths = <list>sizes or self.layout(&params)
        for i, length in enumerate(lengths):
            takes_array = takes_array or is_array(params.arguments[i], length)
        for i, length in enumerate(lengths):
            is_doubtful = takes_array and is_indexer(params.arguments[i], length)
            scan.add_argument(params.arguments[i], length, is_collective, is_doubtful)
            if arguments is not None:
                arguments.append(params.arguments[i][:length])

    cdef bint is_collective(self, KernelParams* params) except -1:
        """Say whether a kernel is NCCL's or NVSHMEM's, which put their names in their kernels'."""
        cdef str function = "cuFuncGetName" if params.function else "cuKernelGetName"
        cdef const char* name = NULL
        get = self.driver.cuFuncGetName if params.function else self.driver.cuKernelGetName
        require(get != NULL, function)
        check(get(&name, params.function or params.kernel), function)
        return strstr(name, b"nccl") != NULL or strstr(name, b"nvshmem") != NULL

    cdef list layout(self, KernelParams* params):
        """Return the size of each of the kernel's parameters."""
        cdef str name = "cuFuncGetParamInfo" if params.function else "cuKernelGetParamInfo"
        cdef uintptr_t kernel = params.function or params.kernel
        cdef size_t offset = 0, size = 0
        cdef int status
        get = (self.driver.cuFuncGetParamInfo if params.function
               else self.driver.cuKernelGetParamInfo)
        require(get != NULL, name)
        found = []
        while True:
            status = get(kernel, len(found), &offset, &size)
            if status == INVALID_VALUE:  # There is no other way to count the parameters.
                return found
            check(status, name)
            found.append(size)


# --- Patching -------------------------------------------------------------------------------------
#
# Every replay of a graphed function points the executable's kernels at that call's arrays.

# One address in a kernel's arguments. The slots of one node are adjacent.
cdef struct PatchSlot:
    int64_t node
    int64_t params  # The node's CUDA_KERNEL_NODE_PARAMS, which leads to the slot.
    int64_t place  # Where the address is stored, in host memory.
    int64_t target  # Which of a launch's addresses it follows.
    int64_t distance  # Its offset from that address.


@cython.binding(False)
cdef class NodePatcher:
    """Launches an executable on other memory each time. This is `Patchable` for CUDA."""

    cdef readonly object executable
    cdef object kept, launch_executable
    cdef bytes slots
    cdef Driver driver
    cdef uintptr_t handle
    cdef bint in_doubt  # The executable may not have what the slots hold, so all are patched.

    def __init__(self, DriverTable table not None, executable, bytes slots, kept):
        """Take `slots`, an array of `PatchSlot`, and `kept`, which owns what they point to."""
        self.executable, self.slots, self.kept = executable, slots, kept
        self.launch_executable, self.handle = executable.launch, executable.graphExec
        self.driver = table.functions

    def launch(self, list addresses, stream):
        """Update the nodes whose addresses have changed, and launch the executable."""
        cdef const PatchSlot* slots = <const PatchSlot*><const char*>self.slots
        cdef size_t i, count = len(self.slots) // sizeof(PatchSlot)
        cdef bint changed = False, patch_all = self.in_doubt
        cdef int64_t address
        cdef int status
        self.in_doubt = True  # A failure leaves slots that the driver has not been given.
        for i in range(count):
            address = <int64_t>addresses[slots[i].target] + slots[i].distance
            if patch_all or memcmp(<void*>slots[i].place, &address, 8):
                memcpy(<void*>slots[i].place, &address, 8)
                changed = True
            if changed and (i + 1 == count or slots[i + 1].node != slots[i].node):
                changed = False
                with nogil:
                    status = self.driver.cuGraphExecKernelNodeSetParams(
                        self.handle, slots[i].node, <void*>slots[i].params)
                check(status, "cuGraphExecKernelNodeSetParams")
        self.in_doubt = False
        self.launch_executable(stream)
