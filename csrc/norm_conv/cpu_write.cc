// From planes to images.
#include "norm_conv/cpu_tiles.h"

namespace jax_ops::norm_conv {
namespace {

// One slice of a strip's results, as (kTile, kStripTiles * kTile, kSlice).
struct Results {
  alignas(64) float at[kTile][kStripTiles * kTile][kSlice];
};

template <typename T>
void WriteStrip(const Problem& p, bool backward, const Strip& strip, int64_t slice,
                const Results& results) {
  const int64_t channels = backward ? p.x_channels : p.y_channels;
  const int rows = std::min<int64_t>(kTile, p.height - strip.top);
  const int columns = std::min<int64_t>(strip.tiles * kTile, p.width - strip.left);
  const int width = SliceWidth(slice, channels);
  const bool adds = p.adds;
  const float* offset = adds ? p.At<float>(kOffset, strip.member) + slice * kSlice : nullptr;
  const T* residual = adds ? p.At<T>(kResidual, strip.member) : nullptr;
  T* out = p.At<T>(kOut, strip.member);
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; ++column) {
      const int64_t start =
          ((strip.top + row) * p.width + strip.left + column) * channels + slice * kSlice;
      ForVectors<float>(width, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
        V value = Load(&results.at[row][column][c]);
        if (adds) value = value + Load(residual + start + c, lanes) + Load(offset + c, lanes);
        Store(out + start + c, value, lanes);
      });
    }
  }
}

}  // namespace

void WriteTiles(const Problem& p, bool backward, TileRange range, int64_t slice,
                const Planes& planes) {
  const int64_t channels = backward ? p.x_channels : p.y_channels;
  const int width = SliceWidth(slice, channels);
  const int64_t pitch = planes.pitch();
  Results results;
  ForStrips(p, range, [&](const Strip& strip) {
    const Upcoming out(p, kOut, strip.member, channels, strip.top, strip.left);
    const Upcoming residual(p, kResidual, strip.member, channels, strip.top, strip.left);
    for (int tile = 0; tile < strip.tiles; ++tile) {
      float* from = planes.At(0, 0, strip.row + tile);
      for (int c = 0; c < width; c += kLanes<float>) {
        const auto write = [&](int row, int column, V value) JAX_OPS_INLINE_LAMBDA {
          Store(&results.at[row][tile * kTile + column][c], value);
        };
        if (c % kLineFloats == 0) {
          out.AskForTile(tile, slice * kSlice + c);
          if (p.adds) residual.AskForTile(tile, slice * kSlice + c);
        }
        Transform<PointsToTile>(AcrossPlanes{from + c, pitch}, write);
      }
    }
    WithImageType(p, [&]<typename T>() { WriteStrip<T>(p, backward, strip, slice, results); });
  });
}

}  // namespace jax_ops::norm_conv
