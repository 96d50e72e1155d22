// PrRoI's weights along one axis of a box: the exact mean of the interpolated map over each bin.
#pragma once

#include "prroi/geometry.h"

namespace jax_ops::prroi {

class Integral {
 public:
  JAX_OPS_SHARED Integral(double low, double high, int64_t bins, int64_t size)
      : anchor_(floor(Clamp(low, 0, 0x1p40) + 0.5)),
        low_(low - anchor_),
        high_(high - anchor_),
        bins_(bins),
        size_(size),
        fraction_(1.0 / bins),
        width_((high - low) / bins),
        inverse_width_(1 / width_) {}

  // The pixels that have weight in a bin.
  JAX_OPS_SHARED PixelRange Pixels(int64_t bin) const {
    const double first = Clamp(anchor_ + floor(Edge(Place(bin), anchor_)), 0, size_);
    const double end = Clamp(anchor_ + ceil(Edge(Place(bin + 1), anchor_)) + 1, first, size_);
    return {int64_t(first), int64_t(end)};
  }

  JAX_OPS_SHARED Weight<double> At(int64_t bin, int64_t pixel) const {
    const double from = Place(bin), to = Place(bin + 1);
    return Between(OverlapOf(from, to, pixel - 1), OverlapOf(from, to, pixel), from, to, pixel);
  }

  // Calls visit(At(bin, pixel)) for each pixel in turn, with half the arithmetic.
  template <typename Visit>
  JAX_OPS_SHARED void ForWeights(int64_t bin, PixelRange pixels, Visit visit) const {
    const double from = Place(bin), to = Place(bin + 1);
    Overlap left = OverlapOf(from, to, pixels.first - 1);
    for (int64_t pixel = pixels.first; pixel < pixels.end; ++pixel) {
      const Overlap right = OverlapOf(from, to, pixel);
      visit(Between(left, right, from, to, pixel));
      left = right;
    }
  }

 private:
  // The part of a bin between two neighbouring pixels, where the map is linear.
  struct Overlap {
    double share;   // Of the bin's width.
    double centre;  // From 0 at the left pixel to 1 at the right.
    double place;   // Of the centre, from 0 at the box's low edge to 1 at its high edge.
  };

  static JAX_OPS_SHARED double Tent(double distance) { return Max(1 - fabs(distance), 0); }

  JAX_OPS_SHARED double Place(int64_t edge) const { return edge == bins_ ? 1 : edge * fraction_; }

  // A place in the box, relative to a pixel.
  JAX_OPS_SHARED double Edge(double place, double pixel) const {
    return low_ * (1 - place) + high_ * place - (pixel - anchor_);
  }

  JAX_OPS_SHARED Overlap OverlapOf(double from, double to, double pixel) const {
    const double start = Edge(from, pixel);
    const double length = Clamp(Min(Edge(to, pixel), -Edge(from, pixel + 1)), 0, Min(width_, 1));
    const double within_bin = Min((Max(-start, 0) + length / 2) * inverse_width_, 1);
    return {length * inverse_width_, Clamp(start, 0, 1) + length / 2,
            from + within_bin * fraction_};
  }

  // The weight of the pixel between two overlaps, in the bin between the places `from` and `to`.
  JAX_OPS_SHARED Weight<double> Between(Overlap left, Overlap right, double from, double to,
                                        double pixel) const {
    const double value = left.share * left.centre + right.share * (1 - right.centre);
    if (width_ < 1) {
      // Moving an edge moves each point of the box in proportion, along the map's slope there.
      const double by_high = left.share * left.place - right.share * right.place;
      return {value, left.share - right.share - by_high, by_high};
    }
    // Leibniz's rule cancels in narrow bins, as the form above does in wide ones.
    const double by_start = (value - Tent(Edge(from, pixel))) * inverse_width_;
    const double by_stop = (Tent(Edge(to, pixel)) - value) * inverse_width_;
    return {value, by_start * (1 - from) + by_stop * (1 - to), by_start * from + by_stop * to};
  }

  double anchor_, low_, high_;  // The edges count from a nearby pixel, to keep a tiny box's digits.
  int64_t bins_, size_;
  double fraction_, width_, inverse_width_;
};

}  // namespace jax_ops::prroi
