// The C++ in PyTorch's hooks: a table that cannot throw, and the functions that must.

#include <cxxabi.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <typeinfo>
#include <unordered_map>

template <typename Value>
class Table {
  std::unordered_map<uint64_t, Value> map;

 public:
  bool add(uint64_t key, const Value& value) noexcept {
    try {
      map[key] = value;
      return true;
    } catch (const std::bad_alloc&) {
      return false;
    }
  }

  Value* find(uint64_t key) noexcept {
    auto found = map.find(key);
    return found == map.end() ? nullptr : &found->second;
  }

  void remove(uint64_t key) noexcept { map.erase(key); }
};

// What a hook has to report once it has let go of the GIL and of every lock.
struct Failure {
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

// Only that type becomes torch.OutOfMemoryError, or makes cuDNN try a smaller workspace. It adds
// nothing to c10::Error, whose size is some 130 bytes.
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

static void throw_if_failed(const Failure& failure) {
  if (failure.message.empty()) return;
#if _GLIBCXX_USE_CXX11_ABI
  if (failure.out_of_memory && error_constructor && out_of_memory_type)
    throw_out_of_memory(failure.message);
#endif
  throw std::runtime_error(failure.message);
}

// Cython cannot throw, so PyTorch calls these, and they call the module's own functions.
static void* (*try_alloc)(size_t, int, uintptr_t, Failure*);
static void (*try_record_stream)(uintptr_t, uintptr_t, Failure*);
static void (*try_set_fraction)(double, int, Failure*);

static void* alloc_hook(size_t size, int device, void* stream) {
  Failure failure;
  void* address = try_alloc(size, device, reinterpret_cast<uintptr_t>(stream), &failure);
  throw_if_failed(failure);
  return address;
}

static void record_stream_hook(void* address, void* stream) {
  Failure failure;
  try_record_stream(reinterpret_cast<uintptr_t>(address), reinterpret_cast<uintptr_t>(stream),
                    &failure);
  throw_if_failed(failure);
}

static void set_fraction_hook(double fraction, int device) {
  Failure failure;
  try_set_fraction(fraction, device, &failure);
  throw_if_failed(failure);
}
