// The buffers of a sum over adjacent axes, checked and viewed as (members, rows, columns).
//
// Both back ends add runs of rows in order, and then the runs' sums in the same way until one row
// is left. So the bits depend on the shape alone, and no float32 sum has many terms.
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::ordered_sum {

struct Extents {
  int64_t members, rows, columns;
};

struct Problem {
  DType dtype;
  const void* x;
  void* total;  // Has the wide type of `dtype`.
  Extents extents;
};

// Every axis of x is a batch axis, and the total is shared along those that are summed.
inline Problem Parse(Call& call) {
  enum Buffer { kX, kTotal, kBuffers };
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({});
  const Tensor& total = call.NextSum("total").OfType(WideOf(x.dtype)).OfShape({});
  call.Finish();
  if (x.size == 0) return {x.dtype, x.data, total.data, {1, 0, total.size}};
  auto members = BatchOf(call, x, total);
  const auto columns = members.PopIf([](Offsets<kBuffers> stride) { return stride[kTotal] != 0; });
  const auto rows = members.PopIf([](Offsets<kBuffers> stride) { return stride[kTotal] == 0; });
  Require(total.size == members.size() * columns.extent && x.size == total.size * rows.extent,
          "total must have the shape of x, but for size 1 on some adjacent axes");
  return {x.dtype, x.data, total.data, {members.size(), rows.extent, columns.extent}};
}

}  // namespace jax_ops::ordered_sum
