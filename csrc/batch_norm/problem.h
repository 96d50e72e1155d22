// The buffers of a masked batch norm's four passes, checked, and their mathematics.
//
// A member is one row of channels. The vectors for each channel are shared along the rows, and so
// are the sums. Between two passes, JAX adds the sums over devices and turns them into vectors.
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::batch_norm {

// With d = x - centre, and dz = dy where the ReLU let y through, on the rows of the mask:
enum class Pass {
  kMoments,       // The sums of d and of d * d.
  kForward,       // y = relu(d * gain + offset + residual)
  kGradientSums,  // The sums of dz and of dz * d.
  kBackward,      // dx = dz * gain + offset + d * slope. The residual's gradient is dz.
};

JAX_OPS_SHARED constexpr bool IsSum(Pass pass) {
  return pass == Pass::kMoments || pass == Pass::kGradientSums;
}
JAX_OPS_SHARED constexpr bool TakesDy(Pass pass) {
  return pass == Pass::kGradientSums || pass == Pass::kBackward;
}

enum Buffer {
  kX,
  kMask,
  kDy,
  kExtra,  // The residual on the way forward, and y for the ReLU on the way back.
  kCentre,
  kGain,
  kOffsetAndSlope,  // The forward pass has no slope.
  kOut,             // y, dx or the two sums.
  kResidualGradient,
  kBuffers
};

// One channel's constants, or a vector of them.
template <typename V>
struct Channel {
  V centre, gain, offset, slope;
};

template <typename V>
struct Pair {
  V first, second;
};

struct Problem {
  DType dtype;
  int64_t rows, channels;
  bool relu, has_residual, has_extra;
  void* data[kBuffers];
  Batch<kBuffers> members;  // Without the rows.
  int64_t out_size;

  template <typename T>
  JAX_OPS_SHARED T* At(Buffer buffer, const Offsets<kBuffers>& member) const {
    return static_cast<T*>(data[buffer]) + member[buffer];
  }

  // `read` takes a vector's address.
  template <Pass kPass, typename A, typename Read>
  JAX_OPS_SHARED auto ReadChannel(const Offsets<kBuffers>& member, const Read& read) const {
    Channel<decltype(read(At<A>(kCentre, member)))> channel = {};
    channel.centre = read(At<A>(kCentre, member));
    if constexpr (!IsSum(kPass)) {
      channel.gain = read(At<A>(kGain, member));
      channel.offset = read(At<A>(kOffsetAndSlope, member));
    }
    if constexpr (kPass == Pass::kBackward) {
      channel.slope = read(At<A>(kOffsetAndSlope, member) + channels);
    }
    return channel;
  }
};

// The terms of the two sums, or the values of the two results. An absent `extra` is zero.
template <Pass kPass, typename V>
JAX_OPS_SHARED Pair<V> Compute(const Channel<V>& channel, V x, V dy, V extra, bool relu) {
  const V d = x - channel.centre, zero = {};
  if constexpr (kPass == Pass::kMoments) {
    return {d, d * d};
  } else if constexpr (kPass == Pass::kForward) {
    const V z = Fma(d, channel.gain, channel.offset) + extra;
    return {relu ? (z <= zero ? zero : z) : z, zero};  // A NaN stays one.
  } else {
    const V dz = relu ? (extra > zero ? dy : zero) : dy;
    if constexpr (kPass == Pass::kGradientSums) return {dz, dz * d};
    return {Fma(dz, channel.gain, Fma(d, channel.slope, channel.offset)), dz};
  }
}

inline Problem Parse(Call& call, Pass pass) {
  Problem p = {};
  p.relu = call.attributes().Int("relu");
  p.has_residual = call.attributes().Int("has_residual");
  p.has_extra = pass == Pass::kForward ? p.has_residual : TakesDy(pass) && p.relu;
  const Shape absent(call.batch().size(), 0);
  std::array<const Shape*, kBuffers> strides;
  strides.fill(&absent);
  bool follows_rows[kBuffers] = {};
  const auto keep = [&](Buffer buffer, const Tensor& tensor, bool has_rows) {
    p.data[buffer] = tensor.data;
    strides[buffer] = &tensor.strides;
    follows_rows[buffer] = has_rows;
  };

  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny});
  p.dtype = x.dtype;
  p.channels = x.shape[0];
  const auto like_x = [&](Buffer buffer, const Tensor& tensor) {
    keep(buffer, tensor.OfType(x.dtype).OfShape(x.shape), true);
  };
  const auto vectors = [&](Buffer buffer, const Tensor& tensor, const Shape& shape) {
    keep(buffer, tensor.OfType(WideOf(x.dtype)).OfShape(shape), false);
  };
  const Shape two = {2, p.channels};
  like_x(kX, x);
  keep(kMask, call.NextOperand("mask").OfType(DType::kBool).OfShape({}), true);
  vectors(kCentre, call.NextOperand("centre"), x.shape);
  if (pass != Pass::kMoments) vectors(kGain, call.NextOperand("gain"), x.shape);
  if (pass == Pass::kForward) vectors(kOffsetAndSlope, call.NextOperand("offset"), x.shape);
  if (p.has_extra) like_x(kExtra, call.NextOperand(TakesDy(pass) ? "y" : "residual"));
  if (TakesDy(pass)) like_x(kDy, call.NextOperand("dy"));
  if (pass == Pass::kBackward) vectors(kOffsetAndSlope, call.NextOperand("correction"), two);
  const Tensor& out = IsSum(pass) ? call.NextSum("sums") : call.NextResult("result");
  IsSum(pass) ? vectors(kOut, out, two) : like_x(kOut, out);
  if (pass == Pass::kBackward && p.has_residual) {
    like_x(kResidualGradient, call.NextResult("the residual's gradient"));
  }
  call.Finish();

  p.out_size = out.size;
  p.members = {call.batch(), strides};
  if (p.members.size() * p.channels == 0) return p;
  const auto is_rows = [&](Offsets<kBuffers> stride) {
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      const int64_t row = buffer == kMask ? 1 : p.channels;
      if (stride[buffer] != (follows_rows[buffer] ? row : 0)) return false;
    }
    return true;
  };
  p.rows = p.members.PopIf(is_rows).extent;
  Require(!IsSum(pass) || out.size == p.members.size() * 2 * p.channels,
          "sums must be shared along the last batch axes alone");
  return p;
}

}  // namespace jax_ops::batch_norm
