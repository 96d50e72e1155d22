// The buffers of a GroupNorm + SiLU call, checked. A member is one sample: (positions, channels).
#pragma once

#include <utility>

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::group_norm {

enum class Pass {
  kForward,    // x, scale, bias, shift -> y, statistics
  kRecompute,  // x, scale, bias, statistics, and an operand that it only waits for -> y
  kBackward,   // x, scale, bias, statistics, dy -> dx, gradients
};

enum Buffer { kX, kScale, kBias, kShift, kStatistics, kDy, kOut, kGradients, kBuffers };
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

  JAX_OPS_SHARED int64_t group_width() const { return channels / groups; }

  template <typename T>
  JAX_OPS_SHARED T* Row(Buffer buffer, const Member& member, int64_t row = 0) const {
    return static_cast<T*>(data[buffer]) + member[buffer] + row * channels;
  }

  // The statistics or gradients that a pass writes, and their size. With no positions they are 0.
  template <typename A>
  std::pair<A*, int64_t> SmallResult(Pass pass) const {
    const int64_t row = pass == Pass::kRecompute ? 0 : members.size() * channels;
    if (pass == Pass::kForward) return {static_cast<A*>(data[kStatistics]), kStatisticsRows * row};
    return {static_cast<A*>(data[kGradients]), kGradientRows * row};
  }
};

// x stands in for the buffers that a pass does not have.
inline Problem Parse(Call& call, Pass pass) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny});
  const int64_t channels = x.shape[1], groups = call.attributes().Int("num_groups");
  Require(groups > 0 && channels % groups == 0, "num_groups must divide the channels");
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
  call.Finish();
  return {.dtype = x.dtype,
          .positions = x.shape[0],
          .channels = channels,
          .groups = groups,
          .epsilon = call.attributes().Float("epsilon"),
          .data = {x.data, scale.data, bias.data, shift.data, statistics.data, dy.data, out.data,
                   gradients.data},
          .members = BatchOf(call, x, scale, bias, shift, statistics, dy, out, gradients)};
}

}  // namespace jax_ops::group_norm
