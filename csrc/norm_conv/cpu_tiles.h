// The images as one list of 4x4 tiles, and the steps between them and planes.
#pragma once

#include <algorithm>

#include "norm_conv/cpu_planes.h"
#include "norm_conv/problem.h"

namespace jax_ops::norm_conv {

// Neighbouring tiles in one row of one sample.
struct Strip {
  Member member;
  int64_t top, left;  // In pixels.
  int tiles;
  int64_t row;  // Of its first tile, in the planes.
};

// Longer strips would activate fewer pixels twice, but push more out of the cache.
constexpr int kStripTiles = 8;

inline int64_t TilesInSample(const Problem& p) {
  return CeilDiv(p.height, kTile) * CeilDiv(p.width, kTile);
}

// Tiles count through all the members. `first` goes with the planes' row `first_row`.
struct TileRange {
  int64_t first, count, first_row = 0;
};

void ForStrips(const Problem& p, TileRange range, auto visit) {
  const int64_t across = CeilDiv(p.width, kTile), in_sample = TilesInSample(p);
  for (int64_t done = 0; done < range.count;) {
    const int64_t tile = range.first + done, place = tile % in_sample;
    const int tiles = std::min({int64_t{kStripTiles}, across - place % across, range.count - done});
    visit(Strip{p.members[tile / in_sample], place / across * kTile, place % across * kTile, tiles,
                range.first_row + done});
    done += tiles;
  }
}

// Parse has refused float64.
void WithImageType(const Problem& p, auto body) {
  WithFloatType(p.norm.dtype, [&]<typename T>() {
    if constexpr (sizeof(T) <= 4) body.template operator()<T>();
  });
}

// A place in an image of any dtype, whose lines are asked for while there is arithmetic to do.
struct Upcoming {
  const char* corner;
  int64_t row_bytes, pixel_bytes, element_bytes;

  Upcoming(const Problem& p, Buffer buffer, const Member& member, int64_t channels, int64_t top,
           int64_t left)
      : element_bytes(p.norm.dtype == DType::kFloat32 ? 4 : 2) {
    pixel_bytes = channels * element_bytes;
    row_bytes = p.width * pixel_bytes;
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
  kActivatedPatches,  // Of x, after the norm, the SiLU and the dropout.
  kCotangentPatches,  // Of dy, for the input's gradient.
  kCotangentTiles,    // Of dy, for the kernel's gradient.
};

// Fills every slice of the planes' rows for these tiles.
void ReadTiles(const Problem& p, Source source, TileRange range, const Planes& planes,
               Scratch<float>& scratch);

// Writes one slice of y, with its offset and residual, or of the activation's gradient.
void WriteTiles(const Problem& p, bool backward, TileRange range, int64_t slice,
                const Planes& planes);

}  // namespace jax_ops::norm_conv
