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
  const uint32_t* key;
  int key_words;     // Two or four. Most keys have two, and padding many of them is slow.
  const void* rate;  // Has the wide type of `dtype`.
  void* out;
  Origin origin;
  uint64_t first_index;
  Batch<kBuffers> runs;  // kIndex walks the mask's row-major index.
  int64_t run_length;

  JAX_OPS_SHARED uint64_t FirstIndex() const { return first_index + origin.Index(); }
  JAX_OPS_SHARED uint32_t KeyWord(int64_t offset, int word) const {
    return word < key_words ? key[offset + word] : 0;
  }
};

// A call for the mask alone has no x.
inline Problem Parse(Call& call, bool mask_only) {
  const Tensor& out = call.NextResult(mask_only ? "mask" : "y").OfScalars();
  mask_only ? out.OfType(DType::kBool) : out.OfFloatType();
  const Tensor& x = mask_only ? out : call.NextOperand("x").OfType(out.dtype).OfScalars();
  const Tensor& key = call.NextOperand("key").OfType(DType::kUint32).OfShape({kAny});
  Require(key.shape[0] == 2 || key.shape[0] == 4, "key must have 2 or 4 words");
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
          .key_words = int(key.shape[0]),
          .rate = rate.data,
          .out = out.data,
          .origin = origin,
          .first_index = uint64_t(call.attributes().Int("first_index")),
          .runs = runs,
          .run_length = run.extent};
}

}  // namespace jax_ops::dropout
