// The kernel's gradient. At each point it is a product over tiles, of the transformed activation
// and the transformed dy. Blocks of tiles are added one after another, and their size depends only
// on the problem, so the sums do not depend on the threads.
#include <vector>

#include "conv/cpu_kernel_sums.h"
#include "winograd/cpu_passes.h"
#include "winograd/cpu_tiles.h"

namespace jax_ops::winograd {
namespace {

constexpr int64_t kBlockTiles = 96;

// Sums over tiles, with all of its workers on one block at a time.
class Summer {
 public:
  Summer(const Problem& problem, Workers& workers)
      : p_(problem),
        workers_(workers),
        x_slices_(CeilDiv(problem.x_channels, kSlice)),
        y_slices_(CeilDiv(problem.y_channels, kSlice)),
        windows_(workers.count()),
        products_(workers.count()) {}

  void Write(TileRange range, float* gradient) {
    const int64_t blocks = CeilDiv(range.count, kBlockTiles);
    activations_.Reserve(x_slices_, CeilDiv(range.count, blocks));
    cotangents_.Reserve(y_slices_, CeilDiv(range.count, blocks));
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t first = range.count * block / blocks;
      const int64_t tiles = range.count * (block + 1) / blocks - first;
      Read({range.first + first, tiles});
      workers_.ForEach(x_slices_ * y_slices_, (tiles + 8) * TileCost(p_),
                       [&](int64_t task, int worker) {
                         AddSlices(task / y_slices_, task % y_slices_, tiles, products_[worker],
                                   gradient, /*add=*/block > 0);
                       });
    }
  }

 private:
  void Read(TileRange block) {
    const double cost = 25.0 * (p_.x_channels + p_.y_channels);
    const auto read = [&](int64_t begin, int64_t end, int worker) {
      const TileRange range = {block.first + begin, end - begin, begin};
      ReadTiles(p_, Source::kInputPatches, range, activations_, windows_[worker]);
      ReadTiles(p_, Source::kCotangentTiles, range, cotangents_, windows_[worker]);
    };
    workers_.ForRanges(block.count, cost, read, kStripTiles);
  }

  void AddSlices(int64_t x_slice, int64_t y_slice, int tiles, Planes& products, float* gradient,
                 bool add) const {
    const Sizes sizes = {SliceWidth(x_slice, p_.x_channels), tiles,
                         SliceWidth(y_slice, p_.y_channels)};
    products.Reserve(1, sizes.rows);
    for (int point = 0; point < kPoints; ++point) {
      MultiplyTransposed(activations_.At(x_slice, point), cotangents_.At(y_slice, point),
                         products.At(0, point), sizes, activations_.pitch());
    }
    const int64_t row_pitch = p_.y_channels, tap_pitch = p_.x_channels * row_pitch;
    const int64_t pitch = products.pitch();
    for (int row = 0; row < sizes.rows; ++row) {
      float* from = products.At(0, 0, row);
      float* corner = gradient + (x_slice * kSlice + row) * row_pitch + y_slice * kSlice;
      ForVectors<float>(sizes.columns, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
        const auto write = [&](int down, int across, V value) JAX_OPS_INLINE_LAMBDA {
          float* to = corner + (down * kTaps + across) * tap_pitch + c;
          Prefetch(to, 2 * row_pitch * sizeof(float));
          Store(to, add ? Load(to, lanes) + value : value, lanes);
        };
        Transform<PointsToTaps>(AcrossPlanes{from + c, pitch}, write);
      });
    }
  }

  const Problem& p_;
  Workers& workers_;
  const int64_t x_slices_, y_slices_;
  Planes activations_, cotangents_;
  std::vector<Scratch<float>> windows_;
  std::vector<Planes> products_;
};

}  // namespace

void WriteKernelGradient(Problem p, Workers& workers) {
  const int64_t sharing = p.members.GroupBySharing(kKernelGradient);
  const int64_t tiles = sharing * TilesInSample(p.y());
  // A small kernel gives a block too few tasks. Its tiles are cut into shares with sums of their
  // own.
  constexpr int64_t kLeastTiles = 128;
  const conv::KernelSums sums(p, sharing, tiles / kLeastTiles);
  const int64_t runs = sums.runs(), shares = sums.shares();
  const auto write = [&](Summer& summer, int64_t job) {
    const int64_t run = job / shares, share = job % shares, first = tiles * share / shares;
    summer.Write({run * tiles + first, tiles * (share + 1) / shares - first}, sums.Of(run, share));
  };

  const int64_t jobs = runs * shares;
  const int64_t tasks_in_block = CeilDiv(p.x_channels, kSlice) * CeilDiv(p.y_channels, kSlice);
  if (jobs >= std::min<int64_t>(4 * workers.count(), tasks_in_block)) {
    Workers alone(1, {});
    std::vector<Summer> summers;
    for (int worker = 0; worker < workers.count(); ++worker) summers.emplace_back(p, alone);
    workers.ForEach(jobs, runs * tiles * TileCost(p),
                    [&](int64_t job, int worker) { write(summers[worker], job); });
  } else {
    Summer summer(p, workers);
    for (int64_t job = 0; job < jobs; ++job) write(summer, job);
  }
  sums.AddShares(workers);
}

}  // namespace jax_ops::winograd
