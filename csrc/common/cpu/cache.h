// The size of the last-level cache.
#pragma once

#include <cstdint>

namespace jax_ops {

// Whether a result of this size, beside as much input, overflows it.
bool OutgrowsCache(int64_t bytes);

}  // namespace jax_ops
