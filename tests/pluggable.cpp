// Calls a pluggable allocator's functions as PyTorch does: from C++, which catches what they throw.

#include <atomic>
#include <cstdint>
#include <cstring>
#include <exception>
#include <string>
#include <thread>
#include <vector>

using Alloc = void* (*)(size_t, int, void*);
using Free = void (*)(void*, size_t, int, void*);

static thread_local std::string error;

template <typename Call>
static const char* caught(Call call) {
  try {
    call();
    return nullptr;
  } catch (const std::exception& thrown) {
    error = thrown.what();
    return error.c_str();
  }
}

extern "C" {

int get_context(void*, uint64_t* context) {
  *context = 1;
  return 0;
}

const char* call_alloc(Alloc alloc, size_t size, int device, void* stream, void** address) {
  return caught([&] { *address = alloc(size, device, stream); });
}

const char* call_record_stream(void (*record)(void*, void*), void* address, void* stream) {
  return caught([&] { record(address, stream); });
}

const char* call_set_fraction(void (*set)(double, int), double fraction, int device) {
  return caught([&] { set(fraction, device); });
}

void free_on_another_thread(Free release, void* address) {
  std::thread(release, address, 0, 0, nullptr).join();
}

// Each thread keeps four blocks with its own byte in them. Returns how many were wrong or failed.
int churn(Alloc alloc, Free release, int threads, int steps, size_t largest) {
  std::atomic<int> wrong{0};
  std::vector<std::thread> running;
  for (int number = 1; number <= threads; number++) {
    running.emplace_back([=, &wrong] {
      unsigned char* blocks[4] = {};
      size_t sizes[4] = {};
      for (int step = 0; step < steps + 4; step++) {
        unsigned char*& block = blocks[step % 4];
        size_t& size = sizes[step % 4];
        if (block) {
          wrong += block[0] != number || block[size / 2] != number || block[size - 1] != number;
          release(block, size, 0, nullptr);
          block = nullptr;
        }
        if (step >= steps) continue;
        size = 1 + (step * 2654435761u + number * 40503u) % largest;
        wrong += !!caught([&] { block = static_cast<unsigned char*>(alloc(size, 0, nullptr)); });
        if (block) block[0] = block[size / 2] = block[size - 1] = number;
      }
    });
  }
  for (auto& thread : running) thread.join();
  return wrong;
}
}
