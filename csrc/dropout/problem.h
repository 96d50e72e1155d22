// The buffers of a dropout call, checked and viewed as runs of consecutive mask elements.
#pragma once

#include "common/batch.h"
#include "common/call.h"
#include "common/origin.h"

namespace jax_ops::dropout {

enum Buffer { kX, kOut, kKey, kRate, kIndex, kBuffers };

struct Problem {
  DType dtype;  // Of `out`: bool for a mask.
  bool upscale;
  const void* x;
  const uint32_t* key;  // Four words.
  const void* rate;     // Has the wide type of `dtype`.
  void* out;
  Origin origin;
  uint64_t first_index;
  Batch<kBuffers> runs;  // kIndex walks the mask's row-major index.
  int64_t run_length;

  JAX_OPS_SHARED uint64_t FirstIndex() const { return first_index + origin.Index(); }
};

// A call for the mask alone has no x.
inline Problem Parse(Call& call, bool mask_only) {
  const Tensor& out = call.NextResult(mask_only ? "mask" : "y").OfScalars();
  mask_only ? out.OfType(DType::kBool) : out.OfFloatType();
  const Tensor& x = mask_only ? out : call.NextOperand("x").OfType(out.dtype).OfScalars();
  const Tensor& key = call.NextOperand("key").OfType(DType::kUint32).OfShape({4});
  const Tensor& rate = call.NextOperand("rate").OfType(WideOf(out.dtype)).OfScalars();
  const Origin origin(call);
  call.Finish();
  const Shape index = IndexStrides(call);
  Batch<kBuffers> runs(call.batch(),
                       {&x.strides, &out.strides, &key.strides, &rate.strides, &index});
  const auto run = runs.PopIf([](const Offsets<kBuffers>& stride) {
    return stride[kX] == 1 && stride[kOut] == 1 && stride[kIndex] == 1 && !stride[kKey] &&
           !stride[kRate];
  });
  return {.dtype = out.dtype,
          .upscale = !mask_only && call.attributes().Int("upscale"),
          .x = x.data,
          .key = key.As<uint32_t>(),
          .rate = rate.data,
          .out = out.data,
          .origin = origin,
          .first_index = uint64_t(call.attributes().Int("first_index")),
          .runs = runs,
          .run_length = run.extent};
}

}  // namespace jax_ops::dropout
