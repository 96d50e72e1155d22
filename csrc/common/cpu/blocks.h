// Blocks of working memory. Large ones are kept from one call to the next.
//
// The C library either maps a large block anew each time, and its page faults then cost as much as
// a kernel, or leaves one behind in the heap of every thread that has run a kernel.
#pragma once

#include <cstddef>

namespace jax_ops {

struct Block {
  void* data = nullptr;  // Aligned to a cache line.
  size_t bytes = 0;
};

// At least so many bytes, with arbitrary contents. Throws std::bad_alloc.
Block TakeBlock(size_t bytes);
void ReturnBlock(Block block);

// Gives the blocks that are kept, and not in use, back to the system.
void ReleaseIdleBlocks();

}  // namespace jax_ops
