// RoIAlign's weights along one axis of a box: the mean of evenly spaced samples in each bin.
//
// The map is linear between two pixels, so the samples there count as one at their centre. A weight
// thus takes the same few steps, however many samples there are.
#pragma once

#include "prroi/geometry.h"

namespace jax_ops::prroi {

// It has the functions of `Integral`.
class Samples {
 public:
  JAX_OPS_SHARED Samples(Edges edges, int64_t bins, int64_t size)
      : edges_(edges),
        size_(size),
        fraction_(1.0 / bins),
        width_((edges.high - edges.low) / bins),
        count_(edges.samples),
        share_(1 / count_),
        step_(width_ / count_) {}

  JAX_OPS_SHARED PixelRange Pixels(int64_t bin) const {
    if (Last(bin) < -1 - kSlack || size_ == 0) return {0, 0};
    if (First(bin) > size_ + kSlack) return {int64_t(size_), int64_t(size_)};
    return {int64_t(Clamp(floor(First(bin)), 0, size_ - 1)),
            int64_t(Clamp(floor(Last(bin)) + 2, 1, size_))};
  }

  JAX_OPS_SHARED Weight<double> At(int64_t bin, int64_t pixel) const {
    return Between(CellAfter(bin, pixel - 1), CellAfter(bin, pixel));
  }

  template <typename Visit>
  JAX_OPS_SHARED void ForWeights(int64_t bin, PixelRange pixels, Visit visit) const {
    Cell left = CellAfter(bin, pixels.first - 1);
    for (int64_t pixel = pixels.first; pixel < pixels.end; ++pixel) {
      const Cell right = CellAfter(bin, pixel);
      visit(Between(left, right));
      left = right;
    }
  }

 private:
  // A sample that lies exactly a pixel outside the map counts, however its place was rounded.
  static constexpr double kSlack = 0x1p-20;

  // A bin's samples from one pixel to the next.
  struct Cell {
    double share;   // Of all the bin's samples.
    double centre;  // From 0 at the left pixel to 1 at the right.
    double sloped;  // The share, or 0 where the map is flat.
    double place;   // Of the centre, from 0 at the box's low edge to 1 at its high edge.
  };

  JAX_OPS_SHARED double First(int64_t bin) const { return edges_.low + bin * width_ + step_ / 2; }
  // In a huge box, rounding must not carry it past the next bin's first.
  JAX_OPS_SHARED double Last(int64_t bin) const {
    return Min(First(bin) + (count_ - 1) * step_, First(bin + 1));
  }

  // It agrees with `Pixels` at the bin's ends, whatever the rounding. With no step, 0 / 0 gives 0.
  JAX_OPS_SHARED double CountBefore(int64_t bin, double pixel) const {
    return pixel > Last(bin) ? count_ : Clamp(ceil((pixel - First(bin)) / step_), 0, count_);
  }

  // Within a pixel outside the map, a sample takes the nearest pixel's value. Beyond, it is zero.
  JAX_OPS_SHARED Cell CellAfter(int64_t bin, double pixel) const {
    const double begin = CountBefore(bin, pixel < 0 ? pixel - kSlack : pixel);
    if (pixel == size_ - 1) {
      const double end = Max(Min(floor((size_ + kSlack - First(bin)) / step_) + 1, count_), begin);
      return {(end - begin) * share_, 0, 0, 0};
    }
    const double end = CountBefore(bin, pixel + 1), share = (end - begin) * share_;
    if (pixel < 0) return {share, 1, 0, 0};
    const double centre = First(bin) - pixel + (begin + end - 1) / 2 * step_;
    return {share, Clamp(centre, 0, 1), share, (bin + (begin + end) / 2 * share_) * fraction_};
  }

  JAX_OPS_SHARED Weight<double> Between(Cell left, Cell right) const {
    const double value = left.share * left.centre + right.share * (1 - right.centre);
    const double by_both = left.sloped - right.sloped;
    if (edges_.widened) return {value, by_both, 0};
    const double by_high = left.sloped * left.place - right.sloped * right.place;
    if (edges_.mirrored) return {value, by_high, by_both - by_high};
    return {value, by_both - by_high, by_high};
  }

  Edges edges_;
  double size_, fraction_, width_, count_, share_, step_;
};

}  // namespace jax_ops::prroi
