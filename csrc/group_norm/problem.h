// The buffers of a GroupNorm + SiLU call, checked. A member is one sample: (positions, channels).
#pragma once

#include <array>
#include <utility>

#include "common/batch.h"
#include "common/call.h"
#include "common/origin.h"

namespace jax_ops::group_norm {

// With dropout after the SiLU, a pass also takes a key, a rate and the shard's origin.
enum class Pass {
  kMeasure,    // The statistics alone, for a convolution that applies them.
  kForward,    // x, scale, bias, shift -> y, statistics
  kRecompute,  // x, scale, bias, statistics, and an operand that it only waits for -> y
  kBackward,   // x, scale, bias, statistics, dy -> dx, gradients
};

// kIndex counts the samples of the whole array, for dropout's mask.
enum Buffer {
  kX,
  kScale,
  kBias,
  kShift,
  kStatistics,
  kDy,
  kOut,
  kGradients,
  kKey,
  kRate,
  kIndex,
  kBuffers
};
using Member = Offsets<kBuffers>;

// The rows of `statistics`. A channel's normalised value is (x - centre) * inverse deviation,
// and its gain is the inverse deviation times the scale.
enum { kCentre, kInverseDeviation, kNormalisedMean, kGain, kStatisticsRows };
// The rows of `gradients`, which are those of one sample.
enum { kByScale, kByBias, kByShift, kGradientRows };

// All but x, dy and out have the wide type of `dtype`.
struct Problem {
  DType dtype;
  int64_t positions, channels, groups;
  double epsilon;
  void* data[kBuffers];
  Batch<kBuffers> members;
  bool drops;
  Origin origin;

  // Of a sample's first element, in the mask of the whole array.
  JAX_OPS_SHARED uint64_t MaskIndex(int64_t sample) const {
    return (origin.Index() + sample) * positions * channels;
  }
  JAX_OPS_SHARED int64_t group_width() const { return channels / groups; }

  template <typename T>
  JAX_OPS_SHARED T* Row(Buffer buffer, const Member& member, int64_t row = 0) const {
    return static_cast<T*>(data[buffer]) + member[buffer] + row * channels;
  }

  // The statistics or gradients that a pass writes, and their size. With no positions they are 0.
  template <typename A>
  std::pair<A*, int64_t> SmallResult(Pass pass) const {
    const int64_t row = pass == Pass::kRecompute ? 0 : members.size() * channels;
    if (pass == Pass::kBackward) return {static_cast<A*>(data[kGradients]), kGradientRows * row};
    return {static_cast<A*>(data[kStatistics]), kStatisticsRows * row};
  }
};

// The last operands of a call, if it has dropout. Otherwise x stands in for them.
struct Dropping {
  Dropping(Call& call, const Tensor& x, bool drops, bool is_indexed)
      : drops(drops),
        key(drops ? &call.NextOperand("key").OfType(DType::kUint32).OfShape({4}) : &x),
        rate(drops ? &call.NextOperand("rate").OfType(WideOf(x.dtype)).OfShape({}) : &x),
        origin(is_indexed ? Origin(call) : Origin()),
        index_strides(drops ? IndexStrides(call) : x.strides) {}

  bool drops;
  const Tensor *key, *rate;
  Origin origin;
  Shape index_strides;
};

// `tensors` are in the order of Buffer.
inline Problem ProblemOf(const Call& call, const std::array<const Tensor*, kKey>& tensors,
                         int64_t positions, const Dropping& dropping) {
  Problem p;
  p.dtype = tensors[kX]->dtype;
  p.positions = positions;
  p.channels = tensors[kX]->shape.back();
  p.groups = call.attributes().Int("num_groups");
  Require(p.groups > 0 && p.channels % p.groups == 0, "num_groups must divide the channels");
  p.epsilon = call.attributes().Float("epsilon");
  std::array<const Shape*, kBuffers> strides;
  for (int buffer = 0; buffer < kIndex; ++buffer) {
    const Tensor* tensor = buffer < kKey    ? tensors[buffer]
                           : buffer == kKey ? dropping.key
                                            : dropping.rate;
    p.data[buffer] = tensor->data;
    strides[buffer] = &tensor->strides;
  }
  strides[kIndex] = &dropping.index_strides;
  p.members = Batch<kBuffers>(call.batch(), strides);
  p.drops = dropping.drops;
  p.origin = dropping.origin;
  return p;
}

// x stands in for the buffers that a pass does not have.
inline Problem Parse(Call& call, Pass pass, bool drops) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny});
  const int64_t channels = x.shape[1];
  const DType wide = WideOf(x.dtype);
  const bool forward = pass == Pass::kForward, backward = pass == Pass::kBackward;
  const Tensor& scale = call.NextOperand("scale").OfType(wide).OfShape({channels});
  const Tensor& bias = call.NextOperand("bias").OfType(wide).OfShape({channels});
  const Tensor& shift = forward ? call.NextOperand("shift").OfType(wide).OfShape({channels}) : x;
  const Tensor& out = call.NextResult(backward ? "dx" : "y").OfType(x.dtype).OfShape(x.shape);
  const Tensor& statistics =
      forward ? call.NextResult("statistics") : call.NextOperand("statistics");
  statistics.OfType(wide).OfShape({kStatisticsRows, channels});
  if (pass == Pass::kRecompute) call.NextOperand("after");
  const Tensor& dy = backward ? call.NextOperand("dy").OfType(x.dtype).OfShape(x.shape) : x;
  const Tensor& gradients =
      backward ? call.NextResult("gradients").OfType(wide).OfShape({kGradientRows, channels}) : x;
  const Dropping dropping(call, x, drops, /*is_indexed=*/drops);
  call.Finish();
  return ProblemOf(call, {&x, &scale, &bias, &shift, &statistics, &dy, &out, &gradients},
                   x.shape[0], dropping);
}

}  // namespace jax_ops::group_norm
