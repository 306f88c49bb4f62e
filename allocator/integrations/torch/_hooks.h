// The part of PyTorch's hooks that Cython cannot write: the functions that throw C++ exceptions,
// and those that call PyTorch's C++ functions by address. _hooks.pyx explains the whole.

#include <cxxabi.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <typeinfo>

// The error that a hook throws once it has released the GIL and every lock.
struct HookFailure {
  std::string message;
  bool out_of_memory = false;

  void set(const char* text, bool is_out_of_memory) noexcept {
    try {
      message = text;
    } catch (const std::bad_alloc&) {
      message = "no host memory";  // This is short enough to need none.
    }
    out_of_memory = is_out_of_memory;
  }
};

// The addresses of c10::Error's constructor and of c10::OutOfMemoryError's type, or 0.
static uintptr_t error_constructor, out_of_memory_type;

// Only c10::OutOfMemoryError becomes torch.OutOfMemoryError, or makes cuDNN try a smaller
// workspace. It adds nothing to c10::Error, whose size is some 130 bytes.
[[noreturn]] static void throw_out_of_memory(const std::string& message) {
  struct SourceLocation {
    const char *function, *file;
    uint32_t line;
  };
  using Constructor = void (*)(void*, SourceLocation, std::string);
  void* error = abi::__cxa_allocate_exception(1024);
  try {
    reinterpret_cast<Constructor>(error_constructor)(error, {"alloc", "allocator", 0}, message);
  } catch (...) {
    abi::__cxa_free_exception(error);
    throw;
  }
  abi::__cxa_throw(error, reinterpret_cast<std::type_info*>(out_of_memory_type),
                   [](void* thrown) { static_cast<std::exception*>(thrown)->~exception(); });
}

// The addresses of c10::memoryProfilingEnabled and c10::reportMemoryUsageToProfiler, or 0.
static uintptr_t is_profiling, report_usage;

static bool profiler_listens() {
  return is_profiling && reinterpret_cast<bool (*)()>(is_profiling)();
}

static void tell_profiler(void* address, int64_t change, size_t allocated, size_t reserved,
                          int number) {
  struct C10Device {
    int8_t type, index;
  };
  const int8_t cuda = 1;
  using Report = void (*)(void*, int64_t, size_t, size_t, C10Device);
  reinterpret_cast<Report>(report_usage)(address, change, allocated, reserved,
                                         {cuda, static_cast<int8_t>(number)});
}

static void throw_if_failed(const HookFailure& failure) {
  if (failure.message.empty()) return;
#if _GLIBCXX_USE_CXX11_ABI
  if (failure.out_of_memory && error_constructor && out_of_memory_type)
    throw_out_of_memory(failure.message);
#endif
  throw std::runtime_error(failure.message);
}

// Cython cannot throw, so PyTorch calls the hooks below, which call these functions of _hooks.pyx.
static void* (*try_alloc)(size_t, int, uintptr_t, HookFailure*);
static void (*try_record_stream)(uintptr_t, uintptr_t, HookFailure*);
static void (*try_set_fraction)(double, int, HookFailure*);
static size_t (*try_largest_block)(int, HookFailure*);

static void* alloc_hook(size_t size, int device, void* stream) {
  HookFailure failure;
  void* address = try_alloc(size, device, reinterpret_cast<uintptr_t>(stream), &failure);
  throw_if_failed(failure);
  return address;
}

static void record_stream_hook(void* address, void* stream) {
  HookFailure failure;
  try_record_stream(reinterpret_cast<uintptr_t>(address), reinterpret_cast<uintptr_t>(stream),
                    &failure);
  throw_if_failed(failure);
}

static void set_fraction_hook(double fraction, int device) {
  HookFailure failure;
  try_set_fraction(fraction, device, &failure);
  throw_if_failed(failure);
}

// The rest stand in for virtual methods of PyTorch's pluggable allocator.

static void cache_info_method(void*, signed char device, size_t* largest) {
  HookFailure failure;
  size_t found = try_largest_block(device, &failure);
  throw_if_failed(failure);
  if (found > *largest) *largest = found;
}

// An empty request gives a null pointer. PyTorch's caching allocator accepts that in raw_delete,
// but its pluggable allocator throws.
static uintptr_t raw_delete;

static void raw_delete_method(void* self, void* address) {
  if (address) reinterpret_cast<decltype(&raw_delete_method)>(raw_delete)(self, address);
}

// Without peer access, PyTorch's plain copy fails on mapped pages. cudaMemcpyPeerAsync does not.
static uintptr_t plain_copy, peer_copy;

static int copy_between_devices(void* self, void* target, int target_device, const void* source,
                                int source_device, size_t size, void* stream, bool are_peers) {
  if (are_peers || target_device == source_device)
    return reinterpret_cast<decltype(&copy_between_devices)>(plain_copy)(
        self, target, target_device, source, source_device, size, stream, are_peers);
  using PeerCopy = int (*)(void*, int, const void*, int, size_t, void*);
  return reinterpret_cast<PeerCopy>(peer_copy)(target, target_device, source, source_device, size,
                                               stream);
}

// The caller cleans up the arguments, so a function that only throws can replace any method.
[[noreturn]] static void refuse(const char* what, const char* remedy) {
  throw std::runtime_error(std::string("cupy-allocator: ") + what +
                           " after allocator.install_torch(). " + remedy);
}

static void refuse_ipc() {
  refuse("PyTorch cannot pass a CUDA tensor between processes",
         "Send allocator.share(tensor), and call torch.from_dlpack(handle.open()) in the other "
         "process. Or send tensor.cpu().");
}

static void refuse_checkpoints() {
  refuse("a memory pool's state cannot be saved or restored, as CUDA graph trees need,",
         "Use torch.cuda.graph, or leave out install_torch().");
}

static void refuse_inspection() {
  refuse("PyTorch's C++ code cannot inspect or observe the allocator",
         "Use torch.cuda.memory_stats(), pool.snapshot() or pool.record_events(), or leave out "
         "install_torch().");
}
