// The rows of the direct convolution's matrix product. A row holds a result's sources, tap after
// tap.
#pragma once

#include "common/cpu/memory.h"
#include "conv/cpu_phases.h"

namespace jax_ops::conv {

// Goes through a phase's results, sample after sample.
struct Cursor {
  int64_t sample, row, column;

  Cursor(const Phase& phase, int64_t index)
      : sample(index / phase.pixels()),
        row(index % phase.pixels() / phase.across.count),
        column(index % phase.across.count) {}

  // Returns whether it has come to another sample.
  bool Advance(const Phase& phase) {
    if (++column < phase.across.count) return false;
    column = 0;
    if (++row < phase.down.count) return false;
    row = 0;
    ++sample;
    return true;
  }
};

// Where a result's taps count from.
template <typename T>
struct Corner {
  const T* image;
  int64_t y, x;
};

// A stretch of the columns of those rows, for one group of channels.
class Patches {
 public:
  Patches(const Phase& phase, Image source, int64_t groups, int64_t group, int64_t first,
          int64_t count)
      : phase_(phase), source_(source) {
    const int64_t channels = source.channels / groups, across = phase.across.taps.size();
    for (int64_t column = first; column < first + count;) {
      const int64_t tap = column / channels, channel = column % channels;
      const Reach::Tap row = phase.down.taps[tap / across],
                       in_row = phase.across.taps[tap % across];
      Piece piece = {row,
                     in_row,
                     channel,
                     0,
                     int(column - first),
                     int(std::min(channels - channel, first + count - column))};
      piece.from = (row.offset * source.width + in_row.offset) * source.channels +
                   group * channels + channel;
      pieces_.push_back(piece);
      if (!runs_.empty() && runs_.back().from + runs_.back().size == piece.from) {
        runs_.back().size += piece.size;
      } else {
        runs_.push_back(piece);
      }
      column += piece.size;
    }
  }

  // Adjacent channels of one tap.
  struct Piece {
    Reach::Tap down, across;
    int64_t channel;  // The first, within the group.
    int64_t from;     // In elements from the corner.
    int to, size;
  };
  const std::vector<Piece>& pieces() const { return pieces_; }

  // The result's row: in the image if it lies there as it is, and otherwise in `room`.
  template <typename T>
  JAX_OPS_INLINE const float* Find(Corner<T> corner, float* room) const {
    if constexpr (std::is_same_v<T, float>) {
      if (runs_.size() == 1 && IsInside(corner))
        return corner.image + Start(corner) + runs_[0].from;
    }
    Copy(corner, room);
    return room;
  }

  // It may write a vector beyond the row.
  template <typename T>
  JAX_OPS_INLINE void Copy(Corner<T> corner, float* row) const {
    const int64_t start = Start(corner);
    if (IsInside(corner)) {
      for (const Piece& run : runs_) {
        WidenPadded(corner.image + (start + run.from), row + run.to, run.size);
      }
      return;
    }
    for (const Piece& piece : pieces_) {
      const uint64_t y = corner.y + piece.down.offset, x = corner.x + piece.across.offset;
      if (y < uint64_t(source_.height) && x < uint64_t(source_.width)) {
        WidenPadded(corner.image + (start + piece.from), row + piece.to, piece.size);
      } else {
        for (int at = 0; at < piece.size; at += kLanes<float>)
          Store(row + piece.to + at, Vec<float>{});
      }
    }
  }

 private:
  bool IsInside(auto corner) const {
    return phase_.down.IsInside(corner.y, source_.height) &&
           phase_.across.IsInside(corner.x, source_.width);
  }
  int64_t Start(auto corner) const {
    return (corner.y * source_.width + corner.x) * source_.channels;
  }

  const Phase& phase_;
  const Image source_;
  std::vector<Piece> pieces_;
  std::vector<Piece> runs_;  // Those that follow each other in the image, joined.
};

}  // namespace jax_ops::conv
