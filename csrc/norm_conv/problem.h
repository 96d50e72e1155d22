// The buffers of GroupNorm, SiLU, dropout and a 3x3 convolution as one call, checked. A member is
// one sample: (height, width, channels). These kernels exist only for the CPU.
#pragma once

#include "conv/problem.h"
#include "group_norm/problem.h"

namespace jax_ops::norm_conv {

// Forward:  x, scale, bias, shift, kernel, [offset, residual], [key, rate] -> y, statistics
// Backward: x, scale, bias, statistics, kernel, dy, [key, rate] -> dx, gradients, dkernel
struct Problem {
  group_norm::Problem norm;
  conv::Problem conv;  // It does not point to the norm yet, since this struct may move.
};

// x stands in for the buffers that a pass does not have.
inline Problem Parse(Call& call, bool backward) {
  constexpr DType kWide = DType::kFloat32;
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny, kAny});
  Require(WideOf(x.dtype) == kWide, "x must have float32 or half precision");
  const int64_t height = x.shape[0], width = x.shape[1], channels = x.shape[2];
  const auto small = [](const Tensor& tensor, const Shape& shape) -> const Tensor& {
    return tensor.OfType(kWide).OfShape(shape);
  };
  const Tensor& scale = small(call.NextOperand("scale"), {channels});
  const Tensor& bias = small(call.NextOperand("bias"), {channels});
  const Tensor& shift = backward ? x : small(call.NextOperand("shift"), {channels});
  const Tensor& out = call.NextResult(backward ? "dx" : "y").OfType(x.dtype);
  const Tensor& statistics =
      small(backward ? call.NextOperand("statistics") : call.NextResult("statistics"),
            {group_norm::kStatisticsRows, channels});
  const Tensor& kernel = small(call.NextOperand("kernel"), {3, 3, channels, kAny});
  const Shape y_shape = {height, width, kernel.shape[3]};
  Require(channels > 0 && y_shape[2] > 0, "kernel must not be empty");
  out.OfShape(backward ? x.shape : y_shape);
  const bool adds = !backward && call.attributes().Int("adds");
  const Tensor& offset = adds ? small(call.NextOperand("offset"), {y_shape[2]}) : x;
  const Tensor& residual = adds ? call.NextOperand("residual").OfType(x.dtype).OfShape(y_shape) : x;
  const Tensor& y = backward ? call.NextOperand("dy").OfType(x.dtype).OfShape(y_shape) : out;
  const Tensor& gradients =
      backward ? small(call.NextResult("gradients"), {group_norm::kGradientRows, channels}) : x;
  const Tensor& dkernel = backward ? small(call.NextSum("dkernel"), kernel.shape) : x;
  const group_norm::Dropping dropping(call, x, call.attributes().Int("drops"), /*is_indexed=*/true);
  call.Finish();

  Problem p;
  // The norm's backward pass works in place, on what the convolution has written to dx.
  p.norm =
      group_norm::ProblemOf(call, {&x, &scale, &bias, &shift, &statistics, &out, &out, &gradients},
                            height * width, dropping);
  p.conv.dtype = x.dtype;
  p.conv.down = {
      .inputs = height, .outputs = height, .taps = 3, .stride = 1, .dilation = 1, .before = 1};
  p.conv.across = {
      .inputs = width, .outputs = width, .taps = 3, .stride = 1, .dilation = 1, .before = 1};
  p.conv.x_channels = channels, p.conv.y_channels = y_shape[2];
  std::array<const Tensor*, conv::kBuffers> tensors = {&x, &y, &kernel, &out};
  if (backward) tensors[conv::kKernelGradient] = &dkernel;
  if (adds) tensors[conv::kOffset] = &offset, tensors[conv::kResidual] = &residual;
  tensors[conv::kBias] = &bias, tensors[conv::kStatistics] = &statistics;
  tensors[conv::kKey] = dropping.key, tensors[conv::kRate] = dropping.rate;
  p.conv.SetBuffers(call, tensors, &dropping.index_strides);
  return p;
}

}  // namespace jax_ops::norm_conv
