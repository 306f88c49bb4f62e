// The two functions that RMM calls. Its exceptions pass through them, so Cython cannot write them.

#include <cstddef>
#include <cstdint>

// RMM's original functions, which take the GIL, and those of _rmm_hooks.pyx, which are tried first.
static uintptr_t rmm_allocate, rmm_deallocate;
static uint64_t (*try_allocate)(size_t, uintptr_t, void*);
static int (*try_deallocate)(uint64_t, uintptr_t, void*);

// Whether this thread's hook has just missed, and what the heap said of that request.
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
