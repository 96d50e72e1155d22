// The buffers of GroupNorm, SiLU, dropout and a 3x3 convolution as one call, checked. A member is
// one sample: (height, width, channels). These kernels exist only for the CPU.
#pragma once

#include "common/batch.h"
#include "common/call.h"
#include "group_norm/problem.h"

namespace jax_ops::norm_conv {

// Forward:  x, scale, bias, shift, kernel, [offset, residual], [key, rate] -> y, statistics
// Backward: x, scale, bias, statistics, kernel, dy, [key, rate] -> dx, gradients, dkernel
//
// kY stands for dy too, and kOut is y or dx.
enum Buffer {
  kX,
  kBias,
  kStatistics,
  kKernel,
  kOffset,
  kResidual,
  kY,
  kOut,
  kKernelGradient,
  kKey,
  kRate,
  kIndex,
  kBuffers
};
using Member = Offsets<kBuffers>;

// The images have the dtype of x, and the rest is float32.
struct Problem {
  group_norm::Problem norm;
  int64_t height, width, x_channels, y_channels;
  bool adds;
  void* data[kBuffers];
  Batch<kBuffers> members;
  int64_t kernel_gradient_size;

  template <typename T>
  T* At(Buffer buffer, const Member& member) const {
    return static_cast<T*>(data[buffer]) + member[buffer];
  }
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
  p.height = height, p.width = width, p.x_channels = channels, p.y_channels = y_shape[2];
  p.adds = adds;
  p.kernel_gradient_size = backward ? dkernel.size : 0;
  const Tensor* tensors[] = {&x, &bias, &statistics, &kernel,      &offset,      &residual,
                             &y, &out,  &dkernel,    dropping.key, dropping.rate};
  std::array<const Shape*, kBuffers> strides;
  for (int buffer = 0; buffer < kIndex; ++buffer) {
    p.data[buffer] = tensors[buffer]->data;
    strides[buffer] = &tensors[buffer]->strides;
  }
  strides[kIndex] = &dropping.index_strides;
  p.members = Batch<kBuffers>(call.batch(), strides);
  return p;
}

}  // namespace jax_ops::norm_conv
