// Boxes, bins and the weights of pixels in them, in float64.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/dtypes.h"

namespace jax_ops::prroi {

// Unlike fmin and fmax, these are one instruction. Each gives `b` if either is NaN.
JAX_OPS_SHARED double Min(double a, double b) { return a < b ? a : b; }
JAX_OPS_SHARED double Max(double a, double b) { return a > b ? a : b; }
JAX_OPS_SHARED double Clamp(double v, double low, double high) { return Min(Max(v, low), high); }

// A float32 sum of many like terms drifts. So a bin that is longer than this, either way, is cut
// into tiles of this side, whose sums are added in float64.
constexpr int kTileSide = 128;

// A pixel's weight in a bin, and its derivatives by the box's two edges on that axis.
template <typename A>
struct Weight {
  A value, by_low, by_high;
};

struct PixelRange {
  int64_t first, end;
};

// One axis of a box, in pixels.
class Side {
 public:
  Side() = default;
  JAX_OPS_SHARED Side(double low, double high, int64_t bins)
      : anchor_(floor(Clamp(low, 0, 0x1p40) + 0.5)),
        low_(low - anchor_),
        high_(high - anchor_),
        bins_(bins),
        fraction_(1.0 / bins),
        width_((high - low) / bins),
        inverse_width_(1 / width_) {}

  JAX_OPS_SHARED bool IsEmpty() const { return !(width_ > 1e-300); }

  // The pixels among `size` that have weight in a bin.
  JAX_OPS_SHARED PixelRange Pixels(int64_t bin, int64_t size) const {
    const double first = Clamp(anchor_ + floor(Edge(Place(bin), anchor_)), 0, size);
    const double end = Clamp(anchor_ + ceil(Edge(Place(bin + 1), anchor_)) + 1, first, size);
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
  int64_t bins_;
  double fraction_, width_, inverse_width_;
};

struct Box {
  enum Kind {
    kRegular,
    kEmpty,      // Padding, or no area: zeros.
    kInvalid,    // Not finite, or on no image or level: NaN.
    kElsewhere,  // On another level of a pyramid, whose pass writes its results.
  };

  Kind kind;
  int64_t image;
  Side x, y;
};

// How to read the rows of `rois`.
struct BoxFormat {
  const void* rois;
  bool is_double;
  // A row ends with its four edges. Before them may stand an image index, and before that a level.
  int columns;
  int level, levels;            // The one that is being pooled, and their number.
  double spatial_scale, shift;  // An edge in pixels is edge * spatial_scale + shift.
  int64_t images, bins_down, bins_across;

  JAX_OPS_SHARED double Entry(int64_t offset) const {
    return is_double ? static_cast<const double*>(rois)[offset]
                     : static_cast<const float*>(rois)[offset];
  }

  JAX_OPS_SHARED Box Read(int64_t offset) const {
    const double own_level = columns == 6 ? trunc(Entry(offset++)) : 0;
    const bool has_level = own_level >= 0 && own_level < levels;
    // The first level's pass also answers for the boxes that are on none.
    if (level != (has_level ? own_level : 0)) return {Box::kElsewhere, 0, {}, {}};
    const double image = columns >= 5 ? trunc(Entry(offset++)) : 0;
    if (image < 0 || own_level < 0) return {Box::kEmpty, 0, {}, {}};
    bool valid = has_level && image < images;
    double edges[4];
    for (int index = 0; index < 4; ++index) {
      edges[index] = Entry(offset + index) * spatial_scale + shift;
      valid = valid && edges[index] - edges[index] == 0;
    }
    if (!valid) return {Box::kInvalid, 0, {}, {}};
    const Side x(edges[0], edges[2], bins_across), y(edges[1], edges[3], bins_down);
    return {x.IsEmpty() || y.IsEmpty() ? Box::kEmpty : Box::kRegular, int64_t(image), x, y};
  }
};

}  // namespace jax_ops::prroi
