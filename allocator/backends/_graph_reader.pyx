"""The driver's graph calls that Python cannot make: one for every node, or with a C callback."""

from libc.stdint cimport uint64_t, uintptr_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

ctypedef int (*GetCaptureInfo)(uintptr_t, int*, uint64_t*, uintptr_t*, uintptr_t**,
                               size_t*) noexcept nogil
ctypedef int (*GetList)(uintptr_t, uintptr_t*, size_t*) noexcept nogil
ctypedef int (*GetValue)(uintptr_t, void*) noexcept nogil
ctypedef int (*GetParamInfo)(uintptr_t, size_t, size_t*, size_t*) noexcept nogil
ctypedef int (*CreateUserObject)(uintptr_t*, uintptr_t, uintptr_t, unsigned,
                                 unsigned) noexcept nogil
ctypedef int (*RetainUserObject)(uintptr_t, uintptr_t, unsigned, unsigned) noexcept nogil
ctypedef int (*CreateStream)(uintptr_t*, unsigned) noexcept nogil
ctypedef int (*DestroyStream)(uintptr_t) noexcept nogil
ctypedef int (*Upload)(uintptr_t, uintptr_t) noexcept nogil
ctypedef int (*LaunchHostFunction)(uintptr_t, uintptr_t, uintptr_t) noexcept nogil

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
    NO_DESTRUCTOR_SYNC = 1
    MOVE = 1
    NON_BLOCKING = 1

cdef enum:
    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    CHILD_GRAPH = 4
    # The kinds up to this one, other than those above, touch no memory of ours: host functions,
    # empty nodes, events, semaphores, and the driver's own allocations.
    MEM_FREE = 11

KINDS = {KERNEL: "Kernel", MEMCPY: "Memcpy", MEMSET: "Memset"}
FUNCTIONS = {
    "cuStreamGetCaptureInfo": 12000,
    "cuGraphGetNodes": 12000,
    "cuGraphNodeGetDependencies": 12000,
    "cuGraphNodeGetType": 12000,
    "cuGraphKernelNodeGetParams": 12000,
    "cuGraphMemcpyNodeGetParams": 12000,
    "cuGraphMemsetNodeGetParams": 12000,
    "cuGraphKernelNodeSetParams": 12000,
    "cuGraphMemcpyNodeSetParams": 12000,
    "cuGraphMemsetNodeSetParams": 12000,
    "cuGraphChildGraphNodeGetGraph": 12000,
    "cuUserObjectCreate": 12000,
    "cuGraphRetainUserObject": 12000,
    "cuStreamCreate": 12000,
    "cuStreamDestroy": 12000,
    "cuGraphUpload": 12000,
    "cuLaunchHostFunc": 12000,
    "cuFuncGetParamInfo": 12040,
    "cuKernelGetParamInfo": 12040,
}


cdef int check(int status, str function) except -1:
    if status:
        raise RuntimeError(f"{function} failed with CUDA error {status}")
    return 0


cdef int add_words(set words, const char* data, size_t size, size_t offset) except -1:
    """Add the values that could be addresses. `offset` is the data's place in the arguments."""
    cdef uint64_t word
    cdef size_t i = (8 - offset % 8) % 8
    while i + 8 <= size:
        memcpy(&word, data + i, 8)
        if word >> 20 and not word >> 57:
            words.add(word)
        i += 8
    return 0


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


cdef class GraphReader:
    cdef dict addresses
    cdef GetCaptureInfo get_capture_info

    def __init__(self, dict addresses):
        """Takes the address of each of `FUNCTIONS` at its version, or 0 if the driver lacks it."""
        self.addresses = addresses
        self.get_capture_info = <GetCaptureInfo>self.function("cuStreamGetCaptureInfo")

    cdef uintptr_t function(self, str name) except 0:
        if not self.addresses[name]:
            raise RuntimeError(f"this CUDA driver has no {name}")
        return self.addresses[name]

    cdef object value(self, str name, uintptr_t node, void* out):
        check((<GetValue>self.function(name))(node, out), name)

    cdef list handles(self, str name, uintptr_t owner):
        cdef GetList get = <GetList>self.function(name)
        cdef size_t i, count = 0
        check(get(owner, NULL, &count), name)
        if not count:
            return []
        cdef uintptr_t* found = <uintptr_t*>calloc(count, sizeof(uintptr_t))
        if not found:
            raise MemoryError
        try:
            check(get(owner, found, &count), name)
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
        check(self.get_capture_info(stream, &status, NULL, NULL, &nodes, &count),
              "cuStreamGetCaptureInfo")
        return [nodes[i] for i in range(count if status == CAPTURE_ACTIVE else 0)]

    def nodes(self, uintptr_t graph):
        return self.handles("cuGraphGetNodes", graph)

    def dependencies(self, uintptr_t node):
        return self.handles("cuGraphNodeGetDependencies", node)

    def call_when_destroyed(self, uintptr_t graph, uintptr_t function, uintptr_t argument):
        cdef CreateUserObject create = <CreateUserObject>self.function("cuUserObjectCreate")
        cdef RetainUserObject retain = <RetainUserObject>self.function("cuGraphRetainUserObject")
        cdef uintptr_t user_object = 0
        check(create(&user_object, argument, function, 1, NO_DESTRUCTOR_SYNC), "cuUserObjectCreate")
        check(retain(graph, user_object, 1, MOVE), "cuGraphRetainUserObject")
        return user_object

    def call_after_launches(self, uintptr_t executable, uintptr_t function, uintptr_t argument):
        """An upload runs nothing, but follows the executable's earlier launches on any stream."""
        cdef CreateStream create = <CreateStream>self.function("cuStreamCreate")
        cdef DestroyStream destroy = <DestroyStream>self.function("cuStreamDestroy")
        cdef Upload upload = <Upload>self.function("cuGraphUpload")
        cdef LaunchHostFunction launch = <LaunchHostFunction>self.function("cuLaunchHostFunc")
        cdef uintptr_t stream = 0
        cdef int status
        check(create(&stream, NON_BLOCKING), "cuStreamCreate")
        with nogil:
            status = upload(executable, stream)
            if not status:
                status = launch(stream, function, argument)
            destroy(stream)
        check(status, "cuGraphUpload or cuLaunchHostFunc")

    def scan(self, nodes, set words):
        """Add the nodes' possible addresses to `words`. A RuntimeError says why it cannot."""
        cdef char[512] raw
        cdef uintptr_t child = 0
        cdef int kind = 0
        layouts = {}
        for node in nodes:
            self.value("cuGraphNodeGetType", node, &kind)
            if kind == KERNEL:
                self.scan_kernel(node, words, layouts)
            elif kind == MEMCPY or kind == MEMSET:
                memset(raw, 0, sizeof(raw))
                self.value("cuGraphMemcpyNodeGetParams" if kind == MEMCPY
                           else "cuGraphMemsetNodeGetParams", node, raw)
                add_words(words, raw, sizeof(raw), 0)
            elif kind == CHILD_GRAPH:
                self.value("cuGraphChildGraphNodeGetGraph", node, &child)
                self.scan(self.nodes(child), words)
            elif kind > MEM_FREE:
                raise RuntimeError(f"a node of CUgraphNodeType {kind} cannot be read")

    cdef object scan_kernel(self, uintptr_t node, set words, dict layouts):
        cdef KernelParams params
        cdef size_t i
        memset(&params, 0, sizeof(params))
        self.value("cuGraphKernelNodeGetParams", node, &params)
        if params.arguments:
            key = params.function or params.kernel
            if key not in layouts:
                layouts[key] = self.layout(&params)
            for i, (offset, length) in enumerate(<list>layouts[key]):
                add_words(words, params.arguments[i], length, offset)
        else:
            packed = packed_arguments(&params)
            add_words(words, packed, len(packed), 0)

    def leaves(self, graph):
        """The (node, kind) of each kernel, copy and memset, those of child graphs included."""
        cdef uintptr_t child = 0
        cdef int kind = 0
        found = []
        for node in self.nodes(graph):
            self.value("cuGraphNodeGetType", node, &kind)
            if kind <= MEMSET:
                found.append((node, kind))
            elif kind == CHILD_GRAPH:
                self.value("cuGraphChildGraphNodeGetGraph", node, &child)
                found += self.leaves(child)
            elif kind > MEM_FREE:
                raise RuntimeError(f"a node of CUgraphNodeType {kind} cannot be read")
        return found

    def parameters(self, uintptr_t node):
        """The bytes of each of a kernel's arguments, or of a copy's or a memset's one struct."""
        cdef char[512] raw
        cdef KernelParams* params = <KernelParams*>raw
        cdef int kind = 0
        memset(raw, 0, sizeof(raw))
        self.value("cuGraphNodeGetType", node, &kind)
        self.value(f"cuGraph{KINDS[kind]}NodeGetParams", node, raw)
        if kind != KERNEL:
            return [raw[:sizeof(raw)]]
        if not params.arguments:
            return [packed_arguments(params)]
        layout = self.layout(params)
        return [params.arguments[i][:length] for i, (_, length) in enumerate(layout)]

    def set_parameters(self, uintptr_t node, list parameters):
        cdef KernelParams params
        cdef void* extra[5]
        cdef size_t i, size = len(parameters[0])
        cdef char* first = parameters[0]
        cdef int kind = 0
        self.value("cuGraphNodeGetType", node, &kind)
        if kind != KERNEL:
            return self.value(f"cuGraph{KINDS[kind]}NodeSetParams", node, first)
        memset(&params, 0, sizeof(params))
        self.value("cuGraphKernelNodeGetParams", node, &params)
        cdef char** arguments = <char**>calloc(len(parameters), sizeof(char*))
        if not arguments:
            raise MemoryError
        try:
            for i in range(len(parameters)):
                arguments[i] = parameters[i]
            extra[0], extra[1] = <void*><uintptr_t>BUFFER_POINTER, first
            extra[2], extra[3], extra[4] = <void*><uintptr_t>BUFFER_SIZE, &size, NULL
            if params.arguments:
                params.arguments, params.extra = arguments, NULL
            else:
                params.extra = extra
            self.value("cuGraphKernelNodeSetParams", node, &params)
        finally:
            free(arguments)

    cdef list layout(self, KernelParams* params):
        """The (offset, size) of each of the kernel's parameters."""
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
            found.append((offset, size))
