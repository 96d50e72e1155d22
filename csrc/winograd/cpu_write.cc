// From planes to images.
#include "conv/cpu_epilogue.h"
#include "winograd/cpu_tiles.h"

namespace jax_ops::winograd {
namespace {

// One slice of a strip's results, as (kTile, kStripTiles * kTile, kSlice).
struct Results {
  alignas(64) float at[kTile][kStripTiles * kTile][kSlice];
};

template <typename T>
void WriteStrip(const Problem& p, Image out, const Strip& strip, int64_t slice,
                const Results& results) {
  const int rows = std::min<int64_t>(kTile, out.height - strip.top);
  const int columns = std::min<int64_t>(strip.tiles * kTile, out.width - strip.left);
  const int width = SliceWidth(slice, out.channels);
  const conv::Epilogue<T> epilogue(p, strip.member);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int64_t pixel = ((strip.top + row) * out.width + strip.left + column) * out.channels;
      epilogue.Write(pixel, slice * kSlice, results.at[row][column], width);
    }
  }
}

}  // namespace

void WriteTiles(const Problem& p, bool backward, TileRange range, int64_t slice,
                const Planes& planes) {
  const Image image = p.Result(backward);
  const bool adds = p.data[kResidual];
  const int width = SliceWidth(slice, image.channels);
  const int64_t pitch = planes.pitch();
  Results results;
  ForStrips(p, image, range, [&](const Strip& strip) {
    const Upcoming out(p, kOut, strip.member, image, strip.top, strip.left);
    const Upcoming residual(p, adds ? kResidual : kOut, strip.member, image, strip.top, strip.left);
    for (int tile = 0; tile < strip.tiles; ++tile) {
      float* from = planes.At(0, 0, strip.row + tile);
      for (int c = 0; c < width; c += kLanes<float>) {
        const auto write = [&](int row, int column, V value) JAX_OPS_INLINE_LAMBDA {
          Store(&results.at[row][tile * kTile + column][c], value);
        };
        if (c % kLineFloats == 0) {
          out.AskForTile(tile, slice * kSlice + c);
          if (adds) residual.AskForTile(tile, slice * kSlice + c);
        }
        Transform<PointsToTile>(AcrossPlanes{from + c, pitch}, write);
      }
    }
    WithImageType(p, [&]<typename T>() { WriteStrip<T>(p, image, strip, slice, results); });
  });
}

}  // namespace jax_ops::winograd
