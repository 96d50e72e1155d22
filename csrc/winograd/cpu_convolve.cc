// The convolution, and the input's gradient, which is one by the flipped and transposed kernel.
//
// A task transforms a block of tiles once, and then computes slices of their results. It transforms
// the kernel as it goes: that costs a few percent, and the transformed kernel, four times as large
// as the kernel, never goes through memory. No sum depends on how the tasks are cut.
#include <vector>

#include "common/cpu/transpose.h"
#include "winograd/cpu_passes.h"
#include "winograd/cpu_tiles.h"

namespace jax_ops::winograd {
namespace {

// More would spread the cost of transforming the kernel, but push the sums out of L2.
constexpr int64_t kBlockTiles = 96;

struct Workspace {
  Planes inputs, weights, sums;
  Scratch<float> window, transposed;
};

// The kernel's weights from one slice of the inputs to one slice of the results.
struct Weights {
  const float* corner;
  int rows, columns;
  int64_t row_pitch, tap_pitch;
};

Weights WeightsBetween(const Problem& p, bool backward, const float* kernel, int64_t from_slice,
                       int64_t to_slice, Scratch<float>& room) {
  const int64_t x_slice = backward ? to_slice : from_slice;
  const int64_t y_slice = backward ? from_slice : to_slice;
  const Weights stored = {kernel + (x_slice * p.y_channels + y_slice) * kSlice,
                          SliceWidth(x_slice, p.x_channels), SliceWidth(y_slice, p.y_channels),
                          p.y_channels, p.x_channels * p.y_channels};
  if (!backward) return stored;
  constexpr int kPitch = kSlice * kSlice + kLineFloats, kLastTap = kTaps * kTaps - 1;
  float* transposed = room.Reserve(kTaps * kTaps * kPitch);
  for (int tap = 0; tap <= kLastTap; ++tap) {
    Transpose(stored.corner + tap * stored.tap_pitch, stored.row_pitch,
              transposed + (kLastTap - tap) * kPitch, kSlice, stored.rows, stored.columns);
  }
  return {transposed, stored.columns, stored.rows, kSlice, kPitch};
}

// Writes one row of the 6x6 points into six planes. The compiler drops the work for the rest.
template <int kRow>
void TransformWeights(const Weights weights, const Planes& planes) {
  const int64_t pitch = planes.pitch();
  for (int row = 0; row < weights.rows; ++row) {
    const float* from = weights.corner + row * weights.row_pitch;
    float* to = planes.At(0, 0, row);
    ForVectors<float>(weights.columns, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
      const auto read = [&](int down, int across) JAX_OPS_INLINE_LAMBDA {
        return Load(from + (down * kTaps + across) * weights.tap_pitch + c, lanes);
      };
      const auto write = [&](int down, int across, V value) JAX_OPS_INLINE_LAMBDA {
        if (down == kRow) Store(to + across * pitch + c, value);
      };
      Transform<TapsToPoints>(read, write);
    });
  }
}

void ConvolveBlock(const Problem& p, bool backward, TileRange range, int64_t first_slice,
                   int64_t end_slice, Workspace& space) {
  const int64_t from_channels = backward ? p.y_channels : p.x_channels;
  const int64_t from_slices = CeilDiv(from_channels, kSlice);
  const float* kernel =
      p.At<float>(kKernel, p.members[range.first / TilesInSample(p.Result(backward))]);
  space.inputs.Reserve(from_slices, range.count);
  space.weights.Reserve(1, SliceWidth(0, from_channels), kPatch);
  space.sums.Reserve(1, range.count);
  const Source source = backward ? Source::kCotangentPatches : Source::kInputPatches;
  ReadTiles(p, source, range, space.inputs, space.window);
  for (int64_t to = first_slice; to < end_slice; ++to) {
    for (int64_t from = 0; from < from_slices; ++from) {
      const Weights weights = WeightsBetween(p, backward, kernel, from, to, space.transposed);
      const Sizes sizes = {int(range.count), weights.rows, weights.columns};
      Unroll<kPatch>([&](auto row) {
        TransformWeights<row()>(weights, space.weights);
        for (int column = 0; column < kPatch; ++column) {
          const int point = row * kPatch + column;
          Multiply(space.inputs.At(from, point), space.weights.At(0, column),
                   space.sums.At(0, point), sizes, /*add=*/from > 0);
        }
      });
    }
    WriteTiles(p, backward, range, to, space.sums);
  }
}

}  // namespace

void Convolve(Problem p, bool backward, Workers& workers) {
  // The tiles that share a kernel make a run, and no block crosses the end of one.
  const int64_t sharing = p.members.GroupBySharing(kKernel), runs = p.members.size() / sharing;
  const int64_t tiles = sharing * TilesInSample(p.Result(backward));
  const int64_t slices = CeilDiv(backward ? p.x_channels : p.y_channels, kSlice);
  // With fewer blocks than workers, each block's slices are shared out before the block is cut.
  const int64_t wanted = CeilDiv(workers.count(), runs);
  int64_t blocks = CeilDiv(tiles, kBlockTiles);
  const int64_t parts = std::min(std::max<int64_t>(wanted / blocks, 1), slices);
  blocks = std::min(RoundUp(blocks, CeilDiv(wanted, parts)), CeilDiv(tiles, 6));

  std::vector<Workspace> spaces(workers.count());
  workers.ForEach(runs * blocks * parts, runs * tiles * TileCost(p), [&](int64_t task, int worker) {
    const int64_t part = task % parts, block = task / parts % blocks, run = task / parts / blocks;
    const int64_t first = tiles * block / blocks, end = tiles * (block + 1) / blocks;
    ConvolveBlock(p, backward, {run * tiles + first, end - first}, slices * part / parts,
                  slices * (part + 1) / parts, spaces[worker]);
  });
}

}  // namespace jax_ops::winograd
