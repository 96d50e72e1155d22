// What a CUDA kernel's host code runs on: XLA's stream, and the call's scratch result.
// Nothing here allocates or synchronises, so calls can be captured in CUDA graphs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "common/call.h"

struct CUstream_st;

namespace jax_ops {

// What one block of a launch takes of a multiprocessor, beside its registers.
struct BlockSize {
  int threads = 0, shared_bytes = 0;
};

class Stream {
 public:
  // A rehearsal: it counts scratch, and launches nothing.
  Stream() = default;

  Stream(CUstream_st* handle, const Tensor& scratch)
      : handle_(handle), scratch_(scratch.As<std::byte>()), capacity_(scratch.size) {}

  bool is_rehearsal() const { return capacity_ < 0; }
  CUstream_st* handle() const { return handle_; }
  int64_t scratch_used() const { return used_; }

  // A rehearsal remembers each launch's number of blocks, for the tests, and the block with the
  // most shared memory, which the budgets are held to.
  void NoteLaunch(int64_t blocks, BlockSize block) {
    grids_.push_back(blocks);
    if (block.shared_bytes >= largest_block_.shared_bytes) largest_block_ = block;
  }
  const std::vector<int64_t>& grids() const { return grids_; }
  BlockSize largest_block() const { return largest_block_; }

  // Uninitialised device memory for the rest of the call. The sizes asked for must depend on shapes
  // and attributes alone. A stored program holds the total that its own version asked for.
  template <typename T>
  T* Scratch(int64_t count) {
    const int64_t start = used_;
    used_ += RoundUp(count * sizeof(T), 128);
    if (is_rehearsal()) return nullptr;
    Require(used_ <= capacity_,
            "the program has less scratch memory than this version of jax_ops needs. Export the "
            "program again, or clear JAX's compilation cache if it came from there");
    return reinterpret_cast<T*>(scratch_ + start);
  }

 private:
  CUstream_st* handle_ = nullptr;
  std::byte* scratch_ = nullptr;
  int64_t capacity_ = -1, used_ = 0;
  std::vector<int64_t> grids_;
  BlockSize largest_block_;
};

}  // namespace jax_ops
