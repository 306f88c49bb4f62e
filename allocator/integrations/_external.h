// A hash table by address that never throws, since its callers hold a spin lock and no GIL.

#include <cstdint>
#include <new>
#include <unordered_map>

template <typename Value>
class AddressTable {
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
