#include <algorithm>
#include <cstdint>
#include <fstream>

#include "common/cpu/cache.h"

namespace jax_ops {

bool OutgrowsCache(int64_t bytes) {
  static const int64_t least = [] {
    // On AMD's processors, sysconf adds up caches of which a core reaches only one.
    int64_t kilobytes = 0;
    std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kilobytes;
    return std::clamp<int64_t>(kilobytes > 0 ? kilobytes * 1024 / 2 : INT64_MAX, 8 << 20, 64 << 20);
  }();
  return bytes >= least;
}

}  // namespace jax_ops
