// Dropout after the SiLU, on the CPU.
#pragma once

#include "common/cpu/scratch.h"
#include "dropout/cpu_stream.h"
#include "group_norm/cpu_band.h"

namespace jax_ops::group_norm {

// The mask of a stretch of elements. The default changes nothing.
template <typename A>
class Mask {
 public:
  Mask() = default;
  // For `count` elements from `index` on. It lasts until `room` is used again.
  Mask(const uint32_t* key, A rate, uint64_t index, int64_t count, Scratch<uint16_t>& room)
      : effect_(dropout::EffectOf(rate, /*upscale=*/true)),
        draws_(dropout::Stream(key).Draw(index, count,
                                         room.Reserve(dropout::Stream::RoomFor(count)))) {}

  // `at` is the place of the band's first element in the stretch.
  template <int kCount>
  JAX_OPS_INLINE Band<A, kCount> Apply(int64_t at, const Band<A, kCount>& band) const {
    if (!draws_) return band;
    return Band<A, kCount>::Of([&](int v) JAX_OPS_INLINE_LAMBDA {
      const auto draws = dropout::LoadDraws<A>(draws_ + at + v * kLanes<A>);
      return draws < IntLike<A>(effect_.threshold) ? Vec<A>{} : band.vectors[v] * effect_.factor;
    });
  }

 private:
  dropout::Effect<A> effect_ = {};
  const uint16_t* draws_ = nullptr;
};

}  // namespace jax_ops::group_norm
