// The buffers of a convolution of images, checked. A member is one sample: (height, width,
// channels). The three kernels are the derivatives of the sum of y * conv(x, kernel) by y, x and
// the kernel. They exist only for the CPU.
#pragma once

#include "common/batch.h"
#include "common/call.h"
#include "common/window.h"

namespace jax_ops::group_norm {
struct Problem;
}

namespace jax_ops::conv {

enum class Pass { kForward, kTransposed, kKernelGradient };

enum Buffer {
  kX,
  kY,
  kKernel,
  kOut,  // In the shape of y, or of x if transposed.
  kKernelGradient,
  // The result is relu(sum * scale + residual + offset), with any of them.
  kScale,
  kOffset,
  kResidual,
  // Only for a norm in front of the convolution.
  kBias,
  kStatistics,
  kKey,
  kRate,
  kIndex,
  kBuffers
};
using Member = Offsets<kBuffers>;

// The size of one sample's x or y.
struct Image {
  Buffer buffer;
  int64_t height, width, channels;
};

// The images have the dtype of x, and the rest is float32.
struct Problem {
  DType dtype;
  WindowSide down, across;
  int64_t x_channels, y_channels, groups = 1;
  bool relu = false;
  void* data[kBuffers] = {};  // Null for those that are absent.
  Batch<kBuffers> members;
  int64_t kernel_gradient_size = 0;
  // If it is not null, x first goes through this norm, a SiLU and perhaps dropout.
  const group_norm::Problem* norm = nullptr;

  Image x() const { return {kX, down.inputs, across.inputs, x_channels}; }
  Image y() const { return {kY, down.outputs, across.outputs, y_channels}; }
  Image Source(bool transposed) const { return transposed ? y() : x(); }
  Image Result(bool transposed) const { return transposed ? x() : y(); }
  int64_t taps() const { return down.taps * across.taps; }
  int64_t kernel_size() const { return taps() * x_channels / groups * y_channels; }

  template <typename T>
  T* At(Buffer buffer, const Member& member) const {
    return data[buffer] ? static_cast<T*>(data[buffer]) + member[buffer] : nullptr;
  }

  // `index_strides` are those of a dropout mask.
  void SetBuffers(const Call& call, const std::array<const Tensor*, kBuffers>& tensors,
                  const Shape* index_strides = nullptr) {
    const Shape absent(call.batch().size(), 0);
    std::array<const Shape*, kBuffers> strides;
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      data[buffer] = tensors[buffer] ? tensors[buffer]->data : nullptr;
      strides[buffer] = tensors[buffer] ? &tensors[buffer]->strides : &absent;
    }
    if (index_strides) strides[kIndex] = index_strides;
    members = Batch<kBuffers>(call.batch(), strides);
    if (tensors[kKernelGradient]) kernel_gradient_size = tensors[kKernelGradient]->size;
  }
};

// Parsing has refused float64.
void WithImageType(const Problem& p, auto body) {
  WithFloatType(p.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) body.template operator()<T>();
  });
}

// Forward:    x, kernel, [scale], [offset], [residual] -> y
// Transposed: y, kernel, [scale], [offset], [residual] -> x
// Gradient:   x, y -> kernel
inline Problem Parse(Call& call, Pass pass) {
  constexpr DType kWide = DType::kFloat32;
  const Attributes& attributes = call.attributes();
  const Tensor& first = call.NextOperand("images").OfFloatType().OfShape({kAny, kAny, kAny});
  Require(WideOf(first.dtype) == kWide, "the images must have float32 or half precision");
  const bool is_gradient = pass == Pass::kKernelGradient, transposed = pass == Pass::kTransposed;
  const Tensor& second = is_gradient ? call.NextOperand("dy") : call.NextResult("result");
  second.OfType(first.dtype).OfShape({kAny, kAny, kAny});
  const Tensor &x = transposed ? second : first, &y = transposed ? first : second;

  Problem p;
  p.dtype = x.dtype;
  p.x_channels = x.shape[2], p.y_channels = y.shape[2], p.groups = attributes.Int("groups");
  Require(p.groups > 0 && p.x_channels % p.groups == 0 && p.y_channels % p.groups == 0,
          "the groups must divide the channels");
  p.down = ParseSide(attributes, "down", x.shape[0], y.shape[0]);
  p.across = ParseSide(attributes, "across", x.shape[1], y.shape[1]);
  const Tensor& kernel = is_gradient ? call.NextSum("dkernel") : call.NextOperand("kernel");
  kernel.OfType(kWide).OfShape({p.down.taps, p.across.taps, p.x_channels / p.groups, p.y_channels});

  std::array<const Tensor*, kBuffers> tensors = {&x, &y};
  tensors[is_gradient ? kKernelGradient : kKernel] = &kernel;
  if (!is_gradient) {
    const auto vector = [&](const char* name) {
      return &call.NextOperand(name).OfType(kWide).OfShape({second.shape[2]});
    };
    tensors[kOut] = &second;
    if (attributes.Int("has_scale")) tensors[kScale] = vector("scale");
    if (attributes.Int("has_offset")) tensors[kOffset] = vector("offset");
    if (attributes.Int("has_residual")) {
      tensors[kResidual] = &call.NextOperand("residual").OfType(x.dtype).OfShape(second.shape);
    }
    p.relu = attributes.Int("relu");
  }
  call.Finish();
  p.SetBuffers(call, tensors);
  return p;
}

}  // namespace jax_ops::conv
