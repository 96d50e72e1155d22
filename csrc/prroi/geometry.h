// Boxes and their bins, in float64.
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

// One axis of a box, in pixels. The tables have its bins from `low` to `high`.
struct Edges {
  double low, high;
  bool mirrored;  // Whether the box was given from high to low, as its result's bins then are.
  bool widened;   // Whether `high` follows `low`, to keep a least width.

  JAX_OPS_SHARED int64_t InResult(int64_t bin, int64_t bins) const {
    return mirrored ? bins - 1 - bin : bin;
  }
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
  Edges x, y;
};

// How to read the rows of `rois`.
struct BoxFormat {
  const void* rois;
  bool is_double;
  // A row ends with its four edges. Before them may stand an image index, and before that a level.
  int columns;
  int level, levels;  // The one that is being pooled, and their number.
  double spatial_scale;
  bool aligned;            // Whether half a pixel is taken from the scaled edges.
  bool is_sampled;         // RoIAlign, and not PrRoI.
  int64_t sampling_ratio;  // Samples along a bin. With 0, as many as it is pixels long.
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
      edges[index] = Entry(offset + index) * spatial_scale - (aligned ? 0.5 : 0);
      valid = valid && edges[index] - edges[index] == 0;
    }
    const Edges x = AsEdges(edges[0], edges[2]), y = AsEdges(edges[1], edges[3]);
    const double width = x.high - x.low, height = y.high - y.low;
    if (is_sampled) valid = valid && width < INFINITY && height < INFINITY;
    if (!valid) return {Box::kInvalid, 0, {}, {}};
    // A fixed number of samples needs no area.
    const bool is_regular =
        sampling_ratio > 0 || (width / bins_across > 1e-300 && height / bins_down > 1e-300);
    return {is_regular ? Box::kRegular : Box::kEmpty, int64_t(image), x, y};
  }

  // RoIAlign's rules are torchvision's.
  JAX_OPS_SHARED Edges AsEdges(double first, double second) const {
    if (is_sampled && !aligned && second - first < 1) return {first, first + 1, false, true};
    if (sampling_ratio > 0 && second < first) return {second, first, true, false};
    return {first, second, false, false};
  }
};

}  // namespace jax_ops::prroi
