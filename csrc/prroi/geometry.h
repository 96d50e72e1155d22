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
  double samples;  // Along each bin, for RoIAlign.
  bool mirrored;   // Whether the box was given from high to low, as its result's bins then are.
  bool widened;    // Whether `high` follows `low`, to keep a least width.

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
    const bool valid = has_level && image < images;
    const Edges x = ReadSide(offset, bins_across), y = ReadSide(offset + 1, bins_down);
    if (!IsFinite(x) || !IsFinite(y) || !valid) return {Box::kInvalid, 0, {}, {}};
    const bool has_bins = HasBins(x, bins_across) && HasBins(y, bins_down);
    return {has_bins ? Box::kRegular : Box::kEmpty, int64_t(image), x, y};
  }

  static JAX_OPS_SHARED bool IsFinite(Edges side) {
    return fabs(side.low) < INFINITY && fabs(side.high) < INFINITY && side.samples < INFINITY;
  }

  JAX_OPS_SHARED bool HasBins(Edges side, int64_t bins) const {
    return is_sampled ? side.samples > 0 : (side.high - side.low) / bins > 1e-300;
  }

  // RoIAlign's rules are torchvision's.
  JAX_OPS_SHARED Edges ReadSide(int64_t offset, int64_t bins) const {
    const double shift = aligned ? 0.5 : 0, entries[2] = {Entry(offset), Entry(offset + 2)};
    const double first = entries[0] * spatial_scale - shift;
    const double second = entries[1] * spatial_scale - shift;
    if (!is_sampled) return {first, second, 0, false, false};
    // It counts samples in the boxes' own precision, which decides if a bin is whole pixels long.
    const auto rounded = [this](double value) { return is_double ? value : double(float(value)); };
    const auto edge = [&](double entry) {
      return rounded(rounded(entry * rounded(spatial_scale)) - shift);
    };
    const double length = rounded(edge(entries[1]) - edge(entries[0]));
    if (!(fabs(length) < INFINITY)) return {first, second, NAN, false, false};
    const bool widened = !aligned && length < 1;
    const double adapted = widened ? 1 : ceil(rounded(length / bins));
    const double samples = sampling_ratio > 0 ? sampling_ratio : adapted;
    if (widened) return {first, first + 1, samples, false, true};
    return {Min(first, second), Max(first, second), samples, second < first, false};
  }
};

}  // namespace jax_ops::prroi
