// Where a shard lies in the whole array, for kernels whose result depends on an element's index.
#pragma once

#include <cstdint>

#include "common/call.h"

namespace jax_ops {

// The row-major strides of the whole array along the batch axes; 0 along those from vmap.
inline Shape IndexStrides(const Call& call) {
  const auto strides = call.attributes().Ints("index_strides");
  Require(strides.size() > call.batch().size(), "index_strides must outnumber the batch axes");
  return Shape(strides.begin(), strides.begin() + call.batch().size());
}

// The operand "origin" is sharded with the data, and starts with the shard's place on each axis.
class Origin {
 public:
  Origin() = default;
  explicit Origin(Call& call) {
    const auto strides = call.attributes().Ints("origin_strides");
    Require(strides.size() <= kMaxAxes, "origin_strides has more than 16 entries");
    axes_ = strides.size();
    place_ = call.NextOperand("origin").OfType(DType::kUint32).OfShape({axes_}).As<uint32_t>();
    for (int axis = 0; axis < axes_; ++axis) strides_[axis] = strides[axis];
  }

  // The row-major index of the shard's first element. Reads the device's memory.
  JAX_OPS_SHARED uint64_t Index() const {
    uint64_t index = 0;
    for (int axis = 0; axis < axes_; ++axis) index += place_[axis] * strides_[axis];
    return index;
  }

 private:
  static constexpr size_t kMaxAxes = 16;
  const uint32_t* place_ = nullptr;
  int axes_ = 0;
  uint64_t strides_[kMaxAxes] = {};
};

}  // namespace jax_ops
