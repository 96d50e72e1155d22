// The images as one list of 4x4 tiles, and the steps between them and planes.
#pragma once

#include <algorithm>

#include "conv/problem.h"
#include "winograd/cpu_planes.h"

namespace jax_ops::winograd {

using conv::Buffer, conv::Image, conv::Member, conv::Problem;
using enum conv::Buffer;

// Neighbouring tiles in one row of one sample.
struct Strip {
  Member member;
  int64_t top, left;  // In pixels.
  int tiles;
  int64_t row;  // Of its first tile, in the planes.
};

// Longer strips would activate fewer pixels twice, but push more out of the cache.
constexpr int kStripTiles = 8;

inline int64_t TilesInSample(Image tiled) {
  return CeilDiv(tiled.height, kTile) * CeilDiv(tiled.width, kTile);
}

// Tiles count through all the members. `first` goes with the planes' row `first_row`.
struct TileRange {
  int64_t first, count, first_row = 0;
};

// The tiles cover the result, or y for the kernel's gradient.
void ForStrips(const Problem& p, Image tiled, TileRange range, auto visit) {
  const int64_t across = CeilDiv(tiled.width, kTile), in_sample = TilesInSample(tiled);
  for (int64_t done = 0; done < range.count;) {
    const int64_t tile = range.first + done, place = tile % in_sample;
    const int tiles = std::min({int64_t{kStripTiles}, across - place % across, range.count - done});
    visit(Strip{p.members[tile / in_sample], place / across * kTile, place % across * kTile, tiles,
                range.first_row + done});
    done += tiles;
  }
}

// A place in an image of any dtype, whose lines are asked for while there is arithmetic to do.
struct Upcoming {
  const char* corner;
  int64_t row_bytes, pixel_bytes, element_bytes;

  Upcoming(const Problem& p, Buffer buffer, const Member& member, Image size, int64_t top,
           int64_t left)
      : element_bytes(SizeOf(p.dtype)) {
    pixel_bytes = size.channels * element_bytes;
    row_bytes = size.width * pixel_bytes;
    corner = static_cast<const char*>(p.data[buffer]) + member[buffer] * element_bytes +
             top * row_bytes + left * pixel_bytes;
  }

  JAX_OPS_INLINE void AskForTile(int tile, int64_t channel) const {
    for (int row = 0; row < kTile; ++row) {
      for (int column = tile * kTile; column < (tile + 1) * kTile; ++column) {
        PrefetchToL2(corner, row * row_bytes + column * pixel_bytes + channel * element_bytes);
      }
    }
  }
};

enum class Source {
  kInputPatches,      // Of x, after any norm, SiLU and dropout.
  kCotangentPatches,  // Of dy, for the input's gradient.
  kCotangentTiles,    // Of dy, for the kernel's gradient.
};

// Fills every slice of the planes' rows for these tiles.
void ReadTiles(const Problem& p, Source source, TileRange range, const Planes& planes,
               Scratch<float>& scratch);

// Writes one slice of the result, through the epilogue.
void WriteTiles(const Problem& p, bool backward, TileRange range, int64_t slice,
                const Planes& planes);

}  // namespace jax_ops::winograd
