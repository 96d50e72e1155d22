// Sparse convolution and its transpose on the CPU, as implicit GEMM. A task owns a block of result
// rows. For each tap it lists the pairs that exist, and the tile reads their rows where they lie.
#include <optional>

#include "common/cpu/transpose.h"
#include "common/registry.h"
#include "sparse_conv/cpu_few_rows.h"
#include "sparse_conv/cpu_pairs.h"
#include "sparse_conv/cpu_tile.h"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kMostBlockBits = 8, kLeastBlockBits = 5;
constexpr int64_t kBlockColumns = 128;  // With 256 rows, the sums stay in the second-level cache.
constexpr int64_t kMostSteps = 256;     // Keeps a panel in the first-level cache.

// sums[target] += source[pair.source] @ panel, for each pair.
template <int kVectors, typename A>
__attribute__((noinline)) void AddPanel(std::span<const Pair> pairs, const A* source,
                                        int64_t source_stride, int64_t steps, const A* panel,
                                        A* sums, int64_t sums_stride) {
  const Pair *pair = pairs.data(), *end = pair + pairs.size();
  while (pair < end) {
    WithConstant<kTileRows>(NextTileRows(end - pair), [&](auto height) JAX_OPS_INLINE_LAMBDA {
      const A* rows[height()];
      Unroll<height()>(
          [&](auto r) JAX_OPS_INLINE_LAMBDA { rows[r] = source + pair[r].source * source_stride; });
      AddTile<height(), kVectors, A>(
          steps, [&](auto r, int64_t step) JAX_OPS_INLINE_LAMBDA { return rows[r][step]; },
          [&](int64_t step) JAX_OPS_INLINE_LAMBDA { return panel + step * kVectors * kLanes<A>; },
          [&](auto r) JAX_OPS_INLINE_LAMBDA { return sums + pair[r].target * sums_stride; });
      pair += height;
    });
  }
}

template <typename T>
class Convolution {
 public:
  Convolution(const Problem& problem, bool transposed, Workers& workers)
      : problem_(problem),
        workers_(workers),
        transposed_(transposed),
        rows_(transposed ? problem.x_rows : problem.y_rows),
        steps_(transposed ? problem.y_channels : problem.x_channels),
        columns_(transposed ? problem.x_channels : problem.y_channels),
        padded_(RoundUp(columns_, kLanes<A>)),
        sums_(workers) {}

  void Run() {
    const int64_t members = problem_.members.size(), across = CeilDiv(columns_, kBlockColumns);
    if (members * rows_ * columns_ == 0) return;
    // A row's sum has the same order in any block, so the blocks may suit the machine.
    while (block_bits_ > kLeastBlockBits &&
           members * across * (rows_ >> block_bits_) < 2 * workers_.count()) {
      --block_bits_;
    }
    WidenSource();
    problem_.weight_dtype == problem_.dtype ? PackWeights<T>() : PackWeights<A>();
    if (transposed_ && !problem_.symmetric) reversed_.emplace(problem_, block_bits_, workers_);
    const int64_t down = CeilDiv(rows_, int64_t{1} << block_bits_);
    const double cost = members * (problem_.y_rows * problem_.taps * EntryCost(steps_, columns_) +
                                   0.3 * rows_ * columns_);
    workers_.ForEach(members * down * across, cost, [&](int64_t task, int worker) {
      SumBlock(task / (down * across), task % down, task / down % across * kBlockColumns, worker);
    });
  }

 private:
  using A = Wide<T>;

  // Each row is read for many taps, so it is cheaper to widen half precision once.
  void WidenSource() {
    const T* source = static_cast<const T*>(transposed_ ? problem_.y : problem_.x);
    if constexpr (std::is_same_v<T, A>) {
      source_ = source;
    } else {
      const int64_t size = transposed_ ? problem_.y_size : problem_.x_size;
      source_ = widened_.Reserve(size);
      workers_.ForRanges(size, 0.2, [&](int64_t begin, int64_t end, int) {
        Convert(source + begin, widened_.data() + begin, end - begin);
      });
    }
  }

  // Packs every matrix of the weight buffer as [panel][step][column].
  template <typename W>
  void PackWeights() {
    if (steps_ == 0) return;
    const int64_t matrices = problem_.weight_size / (steps_ * columns_);
    packed_.Reserve(matrices * steps_ * padded_);
    workers_.ForRanges(matrices, 0.4 * steps_ * padded_, [&](int64_t begin, int64_t end, int) {
      for (int64_t matrix = begin; matrix < end; ++matrix) {
        const W* weight = static_cast<const W*>(problem_.weight) + matrix * steps_ * columns_;
        for (int64_t column = 0; column < columns_; column += kPanel<A>) {
          A* panel = &packed_[(matrix * padded_ + column) * steps_];
          const int64_t width = PanelWidth<A>(column, padded_);
          const int64_t count = std::min(width, columns_ - column);
          if (transposed_) {
            if (count < width) std::fill_n(panel, steps_ * width, A(0));
            Transpose(weight + column * steps_, steps_, panel, width, count, steps_);
          } else {
            for (int64_t step = 0; step < steps_; ++step) {
              WidenPadded(weight + step * columns_ + column, panel + step * width, count);
            }
          }
        }
      }
    });
  }

  void SumBlock(int64_t member, int64_t block, int64_t left, int worker) {
    const auto offsets = problem_.members[member];
    const int64_t top = block << block_bits_, taps = problem_.taps;
    const int64_t height = std::min(int64_t{1} << block_bits_, rows_ - top);
    const int64_t width = std::min(kBlockColumns, columns_ - left);
    const int64_t pitch = RoundUp(width, kLanes<A>);
    T* out = static_cast<T*>(transposed_ ? problem_.x : problem_.y) +
             offsets[transposed_ ? kX : kY] + top * columns_ + left;
    const bool padding =
        !reversed_ && IsPadding(problem_, problem_.table + offsets[kTable] + top * taps, height);
    if (padding && !problem_.bias && width == columns_) {
      std::fill_n(out, height * width, T{});
      return;
    }
    A* sums = sums_.Reserve(worker, height * pitch);
    std::fill_n(sums, height * pitch, A(0));

    const A* source = source_ + offsets[transposed_ ? kY : kX];
    const auto add_tap = [&](int64_t tap, std::span<const Pair> pairs) {
      const int64_t matrix = offsets[kWeight] / (steps_ * columns_) + tap;
      for (int64_t step = 0; step < steps_; step += kMostSteps) {
        for (int64_t column = 0; column < pitch; column += kPanel<A>) {
          const int panel_width = PanelWidth<A>(column, pitch);
          const A* panel =
              &packed_[(matrix * padded_ + left + column) * steps_ + step * panel_width];
          WithConstant<kTileVectors>(panel_width / kLanes<A>, [&](auto vectors) {
            AddPanel<vectors()>(pairs, source + step, steps_, std::min(kMostSteps, steps_ - step),
                                panel, sums + column, pitch);
          });
        }
      }
    };
    if (reversed_ && steps_ > 0) {
      reversed_->ForTaps(member, block, add_tap);
    } else if (steps_ > 0 && !padding) {
      Pair room[1 << kMostBlockBits];
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t entry = offsets[kTable] + top * taps + (transposed_ ? taps - 1 - tap : tap);
        add_tap(tap, GatherPairs(problem_, problem_.table + entry, height, room));
      }
    }

    for (int64_t row = 0; row < height; ++row, out += columns_, sums += pitch) {
      const bool biased = problem_.bias && problem_.biased[offsets[kBiased] + top + row];
      ForVectors<A>(width, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        Vec<A> sum = Load(sums + at);
        if (biased) {
          sum += Load(static_cast<const A*>(problem_.bias) + offsets[kBias] + left + at, lanes);
        }
        Store(out + at, sum, lanes);
      });
    }
  }

  const Problem& problem_;
  Workers& workers_;
  const bool transposed_;
  // The product for each tap is (rows_, steps_) by (steps_, columns_).
  const int64_t rows_, steps_, columns_, padded_;
  int block_bits_ = kMostBlockBits;
  const A* source_ = nullptr;
  Scratch<A> widened_, packed_;
  WorkerScratch<A> sums_;
  std::optional<ReversedPairs> reversed_;
};

template <Pass kPass>
void Run(Call& call, Workers& workers) {
  const Problem problem = Parse(call, kPass);
  if (HasFewRows(problem, kPass)) return RunOnFewRows(problem, kPass, workers);
  WithFloatType(problem.dtype, [&]<typename T>() {
    Convolution<T>(problem, kPass == Pass::kTransposed, workers).Run();
  });
}

const Registration<Workers> forward("sparse_conv_forward", Run<Pass::kForward>);
const Registration<Workers> transposed("sparse_conv_transposed", Run<Pass::kTransposed>);

}  // namespace
}  // namespace jax_ops::sparse_conv
