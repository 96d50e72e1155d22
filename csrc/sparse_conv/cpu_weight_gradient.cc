// The weight gradient of sparse convolution on the CPU. A task sums some taps over one split of the
// rows; the splits, which depend on the shapes alone, are then added in order.
#include "common/registry.h"
#include "sparse_conv/cpu_few_rows.h"
#include "sparse_conv/cpu_pairs.h"
#include "sparse_conv/cpu_tile.h"

namespace jax_ops::sparse_conv {
namespace {

constexpr int64_t kBlockRows = 512;  // Of the table, listed at a time.
constexpr int64_t kMostSteps = 128;  // Pairs, packed at a time.

// sums += transpose(left) @ panel, where `left` has `rows` columns.
template <int kVectors, typename A>
__attribute__((noinline)) void AddPanel(const A* left, int64_t left_stride, int64_t rows,
                                        int64_t steps, const A* panel, A* sums,
                                        int64_t sums_stride) {
  int64_t row = 0;
  while (row < rows) {
    WithConstant<kTileRows>(NextTileRows(rows - row), [&](auto height) JAX_OPS_INLINE_LAMBDA {
      AddTile<height(), kVectors, A>(
          steps,
          [&](auto r, int64_t step)
              JAX_OPS_INLINE_LAMBDA { return (left + row + step * left_stride)[r]; },
          [&](int64_t step) JAX_OPS_INLINE_LAMBDA { return panel + step * kVectors * kLanes<A>; },
          [&](auto r) JAX_OPS_INLINE_LAMBDA { return sums + (row + r) * sums_stride; });
      row += height;
    });
  }
}

template <typename T>
class WeightGradient {
 public:
  WeightGradient(const Problem& problem, Workers& workers)
      : problem_(problem),
        workers_(workers),
        x_pitch_(PitchOf(problem.x_channels)),
        y_pitch_(RoundUp(problem.y_channels, kLanes<A>)),
        matrix_(problem.x_channels * y_pitch_),
        packs_(workers) {}

  void Run() {
    const int64_t members = problem_.members.size(), taps = problem_.taps;
    // Taps of a group reuse the rows while they are cached, as long as their sums fit there too.
    // With few rows, it takes more taps to make a task worth its while.
    const int64_t most = 9 * CeilDiv(kBlockRows, std::max<int64_t>(problem_.y_rows, 1));
    const int64_t group = std::clamp<int64_t>(kGroupElements / matrix_, 1, most);
    const int64_t groups = CeilDiv(taps, group);
    // Enough tasks for a large machine, but partial sums no larger than x and y together.
    const int64_t affordable = problem_.y_rows * (x_pitch_ + y_pitch_) / (taps * matrix_);
    const int64_t splits = std::max<int64_t>(
        std::min({CeilDiv(kTasks, groups * members), affordable, problem_.y_rows / kBlockRows}), 1);
    Scratch<A> partials(members * splits * taps * matrix_);

    const double cost =
        members * problem_.y_rows * taps * EntryCost(problem_.x_channels, problem_.y_channels);
    workers_.ForEach(members * splits * groups, cost, [&](int64_t task, int worker) {
      const int64_t part = task / groups, split = part % splits, first = task % groups * group;
      SumSplit(problem_.members[part / splits], split * problem_.y_rows / splits,
               (split + 1) * problem_.y_rows / splits, first, std::min(group, taps - first),
               &partials[(part * taps + first) * matrix_], worker);
    });

    const int64_t rows = taps * problem_.x_channels, columns = problem_.y_channels;
    workers_.ForRanges(
        members * rows, 0.2 * splits * y_pitch_, [&](int64_t begin, int64_t end, int) {
          for (int64_t row = begin; row < end; ++row) {
            const A* first = &partials[(row / rows * splits * rows + row % rows) * y_pitch_];
            A* out = static_cast<A*>(problem_.weight) + row * columns;
            ForVectors<A>(columns, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
              Vec<A> sum = {};
              for (int64_t split = 0; split < splits; ++split) {
                sum += Load(first + split * rows * y_pitch_ + at);
              }
              Store(out + at, sum, lanes);
            });
          }
        });
  }

 private:
  using A = Wide<T>;

  static constexpr int64_t kTasks = 64, kGroupElements = 32768;

  // The tile walks down a column of packed x, so wide rows take an odd number of cache lines.
  static int64_t PitchOf(int64_t channels) {
    constexpr int64_t kLine = 64 / sizeof(A);
    if (channels <= 2 * kLine) return RoundUp(channels, kLanes<A>);
    return (CeilDiv(channels, kLine) | 1) * kLine;
  }

  void SumSplit(const Offsets<kBuffers>& member, int64_t begin, int64_t end, int64_t first_tap,
                int64_t taps, A* sums, int worker) {
    std::fill_n(sums, taps * matrix_, A(0));
    A* pack = packs_.Reserve(worker, kMostSteps * (x_pitch_ + y_pitch_));
    const T* x = static_cast<const T*>(problem_.x) + member[kX];
    Pair room[kBlockRows];
    for (int64_t top = begin; top < end; top += kBlockRows) {
      const T* y = static_cast<const T*>(problem_.y) + member[kY] + top * problem_.y_channels;
      const int32_t* table = problem_.table + member[kTable] + top * problem_.taps + first_tap;
      if (IsPadding(problem_, table, std::min(kBlockRows, end - top), taps)) continue;
      for (int64_t tap = 0; tap < taps; ++tap) {
        auto pairs = GatherPairs(problem_, table + tap, std::min(kBlockRows, end - top), room);
        for (int64_t chunks = CeilDiv(pairs.size(), kMostSteps); chunks > 0; --chunks) {
          const int64_t steps = CeilDiv(pairs.size(), chunks);
          AddPairs(pairs.first(steps), x, y, pack, sums + tap * matrix_);
          pairs = pairs.subspan(steps);
        }
      }
    }
  }

  void AddPairs(std::span<const Pair> pairs, const T* x, const T* y, A* pack, A* sums) const {
    const int64_t steps = pairs.size(), x_pitch = x_pitch_, y_pitch = y_pitch_;
    const int64_t x_channels = problem_.x_channels, y_channels = problem_.y_channels;
    const int64_t whole = y_channels / kPanel<A> * kPanel<A>;
    A* panels = pack + steps * x_pitch;
    for (int64_t step = 0; step < steps; ++step) {
      WidenPadded(x + pairs[step].source * x_channels, pack + step * x_pitch, x_channels);
      const T* row = y + pairs[step].target * y_channels;
      for (int64_t column = 0; column < whole; column += kPanel<A>) {
        A* to = panels + column * steps + step * kPanel<A>;
        Unroll<kTileVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          Store(to + v * kLanes<A>, Load(row + column + v * kLanes<A>));
        });
      }
      WidenPadded(row + whole, panels + whole * steps + step * (y_pitch - whole),
                  y_channels - whole);
    }
    for (int64_t column = 0; column < y_pitch; column += kPanel<A>) {
      WithConstant<kTileVectors>(PanelWidth<A>(column, y_pitch) / kLanes<A>, [&](auto vectors) {
        AddPanel<vectors()>(pack, x_pitch, x_channels, steps, panels + column * steps,
                            sums + column, y_pitch);
      });
    }
  }

  const Problem& problem_;
  Workers& workers_;
  const int64_t x_pitch_, y_pitch_, matrix_;
  WorkerScratch<A> packs_;
};

void Run(Call& call, Workers& workers) {
  const Problem problem = Parse(call, Pass::kWeightGradient);
  if (problem.weight_size == 0) return;
  if (HasFewRows(problem, Pass::kWeightGradient)) {
    return RunOnFewRows(problem, Pass::kWeightGradient, workers);
  }
  WithFloatType(problem.dtype, [&]<typename T>() { WeightGradient<T>(problem, workers).Run(); });
}

const Registration<Workers> weight_gradient("sparse_conv_weight_gradient", Run);

}  // namespace
}  // namespace jax_ops::sparse_conv
