// The buffers of an octree's max pooling, checked, and the rule that picks a child.
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::max_pool {

constexpr int kOctants = 8;

enum Buffer { kX, kTable, kReal, kY, kOctant, kBuffers };

// A parent without children gets -inf, one that is not real gets 0, and both get octant 0.
struct Problem {
  DType dtype;
  int64_t x_rows, parents, channels;
  const void* x;
  const int32_t* table;  // Each parent's children, as rows of x. Any other entry is absent.
  const bool* real;
  void* y;
  int32_t* octants;
  Batch<kBuffers> members;

  JAX_OPS_SHARED bool IsRow(int32_t entry) const { return uint64_t(entry) < uint64_t(x_rows); }
};

// Whether a later child replaces the best so far. The first of equals stays, as does the first NaN.
template <typename V>
JAX_OPS_SHARED auto Beats(V value, V best) {
  return !(value <= best) && best == best;
}

inline Problem Parse(Call& call) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny});
  const Tensor& y = call.NextResult("y").OfType(x.dtype).OfShape({kAny, x.shape[1]});
  const Tensor& octants = call.NextResult("octants").OfType(DType::kInt32).OfShape(y.shape);
  const int64_t parents = y.shape[0];
  const Tensor& table =
      call.NextOperand("table").OfType(DType::kInt32).OfShape({parents, kOctants});
  const Tensor& real = call.NextOperand("real").OfType(DType::kBool).OfShape({parents});
  call.Finish();
  return {.dtype = x.dtype,
          .x_rows = x.shape[0],
          .parents = parents,
          .channels = x.shape[1],
          .x = x.data,
          .table = table.As<int32_t>(),
          .real = real.As<bool>(),
          .y = y.data,
          .octants = octants.As<int32_t>(),
          .members = BatchOf(call, x, table, real, y, octants)};
}

}  // namespace jax_ops::max_pool
