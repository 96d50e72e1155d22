// Readies the pages of a result before a kernel writes it.
//
// With glibc's defaults a large result is new memory at most calls, and taking its pages one fault
// at a time costs several times as much as a kernel.
#pragma once

#include <cstddef>

#include "common/cpu/workers.h"

namespace jax_ops {

// Has the system map those pages of a buffer that it has not yet, as huge pages where it allows
// them. The contents stay as they are, and so does the allocator.
void MapPages(void* data, size_t bytes, Workers& workers);

}  // namespace jax_ops
