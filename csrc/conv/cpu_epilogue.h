// What is done to a convolution's sums as they are written.
#pragma once

#include "common/cpu/memory.h"
#include "conv/problem.h"

namespace jax_ops::conv {

// For one sample.
template <typename T>
class Epilogue {
 public:
  Epilogue(const Problem& p, const Member& member)
      : out_(p.At<T>(kOut, member)),
        residual_(p.At<T>(kResidual, member)),
        scale_(p.At<float>(kScale, member)),
        offset_(p.At<float>(kOffset, member)),
        relu_(p.relu) {}

  // Writes `width` channels from `channel` on, of the pixel that starts at the element `pixel`.
  // `sums` is padded to whole vectors.
  JAX_OPS_INLINE void Write(int64_t pixel, int64_t channel, const float* sums, int width) const {
    const Epilogue own = *this;  // A copy, which the stores cannot be suspected of changing.
    ForVectors<float>(width, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
      const int64_t c = channel + at;
      Vec<float> value = Load(sums + at);
      if (own.scale_) value *= Load(own.scale_ + c, lanes);
      if (own.residual_) value += Load(own.residual_ + pixel + c, lanes);
      if (own.offset_) value += Load(own.offset_ + c, lanes);
      if (own.relu_) value = value <= 0 ? Vec<float>{} : value;  // A NaN stays one.
      Store(own.out_ + pixel + c, value, lanes);
    });
  }

  // Asks for the lines that such a Write will touch.
  JAX_OPS_INLINE void AskFor(int64_t element, int width) const {
    for (int byte = 0; byte < width * int{sizeof(T)}; byte += 64) {
      PrefetchToL2(out_ + element, byte);
      if (residual_) PrefetchToL2(residual_ + element, byte);
    }
  }

 private:
  T* out_;
  const T* residual_;
  const float *scale_, *offset_;
  bool relu_;
};

}  // namespace jax_ops::conv
