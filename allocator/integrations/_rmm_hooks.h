// RMM's exceptions pass through these two functions, which Cython therefore cannot write.

#include <cstddef>
#include <cstdint>

static uintptr_t rmm_allocate, rmm_deallocate;
static uint64_t (*try_allocate)(size_t, uintptr_t, void*);
static int (*try_deallocate)(uint64_t, uintptr_t, void*);

// What the heap said of the request that this thread is taking to Python.
static thread_local int has_missed, was_counted;
static thread_local uint64_t repeats;

// RMM's stream is a class around one handle, and is passed just as that would be.
static void* allocate_hook(size_t size, void* stream, void* callback) {
  if (!size) return nullptr;
  if (uint64_t address = try_allocate(size, reinterpret_cast<uintptr_t>(stream), callback))
    return reinterpret_cast<void*>(address);
  return reinterpret_cast<decltype(&allocate_hook)>(rmm_allocate)(size, stream, callback);
}

static void deallocate_hook(void* address, size_t size, void* stream, void* callback) {
  auto handle = reinterpret_cast<uintptr_t>(stream);
  if (!try_deallocate(reinterpret_cast<uint64_t>(address), handle, callback))
    reinterpret_cast<decltype(&deallocate_hook)>(rmm_deallocate)(address, size, stream, callback);
}
