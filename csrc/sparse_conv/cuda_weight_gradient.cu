// The weight gradient of sparse convolution on CUDA. A block sums a square of one tap's matrix over
// one split of the rows. It lists the pairs that exist, so absent ones cost no arithmetic.
#include "sparse_conv/cuda_operands.cuh"
#include "sparse_conv/cuda_tile.cuh"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kListed = 1024;  // Rows of the table, listed at a time.
// The most pairs that are summed before the sums are set aside. Half-precision features may have a
// float32 gradient, and truncation then takes less than 1e-5 of it.
constexpr int kLongestSum = 1024;
static_assert(kListed <= kLongestSum);

template <typename S>
struct Plan {
  Rows<S> x, y;
  Output<Wide<S>> out;  // Its rows are the taps' matrices, one below the other.
  int64_t down, across;
};

struct Pair {
  int32_t x_row, y_row;
};

// Its warps stand two abreast.
template <typename Math, int kSide>
class Block {
 public:
  using S = typename Math::S;
  using A = Wide<S>;
  using Shape = BlockShape<kSide>;

  static constexpr int kWarps = Shape::kWarps, kEntriesPerThread = kListed / Shape::kThreads;
  static constexpr int kWarpRows = kSide / (kWarps / 2), kWarpColumns = kSide / 2;
  static constexpr int kDepth = (kSide == 64 ? 4 : 8) * kPacket<S>;  // Pairs in one stage.
  static constexpr int kPitch = kSide + 8;                           // Spreads rows over the banks.
  static constexpr int kStageBytes = 2 * kDepth * kPitch * sizeof(S);
  static constexpr int kStagesBytes = Shape::kStages * kStageBytes;
  static constexpr int kSharedBytes = kStagesBytes + kListed * sizeof(Pair) + kWarps * sizeof(int);
  static_assert(kWarps * kStagingSize<kWarpColumns / 8> * sizeof(A) <= kStagesBytes);

  // Taps change fastest, so that blocks which run together read the same rows.
  JAX_OPS_DEVICE Block(const Problem& p, const Plan<S>& plan, uint32_t task) : p_(p), plan_(plan) {
    tap_ = task % uint32_t(p.taps);
    task /= uint32_t(p.taps);
    left_ = task % uint32_t(plan.across) * kSide;
    task /= uint32_t(plan.across);
    top_ = task % uint32_t(plan.down) * kSide;
    task /= uint32_t(plan.down);
    split_ = task % uint32_t(plan.out.splits);
    member_ = task / uint32_t(plan.out.splits);
  }

  JAX_OPS_DEVICE void Run() {
    const int64_t end = (split_ + 1) * p_.y_rows / plan_.out.splits;
    int terms = 0;
    bool has_aside = false;
    for (int64_t first = split_ * p_.y_rows / plan_.out.splits; first < end; first += kListed) {
      const int count = ListPairs(first, end);
      if (terms + count > kLongestSum) {
        VisitSums([&](int64_t row, int column, const Packet<A>& sums) {
          return plan_.out.SetAside(member_, split_, row, column, sums, has_aside);
        });
        SyncBlock();  // The stages are filled next, and the sums went through them.
        terms = 0;
        has_aside = true;
      }
      AddPairs(count);
      terms += count;
    }
    VisitSums([&](int64_t row, int column, Packet<A> sums) {
      if (has_aside) Add(sums, plan_.out.Aside(member_, split_, row, column));
      plan_.out.Write(p_, member_, split_, row, column, sums);
    });
  }

 private:
  // As VisitTile, by the rows and columns of the result, and only within it.
  template <typename Visit>
  JAX_OPS_DEVICE void VisitSums(Visit visit) {
    VisitTile<A, kWarpRows / 16, kWarpColumns / 8>(
        tile_, [&](int row, int column, const Packet<A>& sums) {
          row += top_ + WarpTop();
          column += left_ + WarpLeft();
          if (row >= p_.x_channels || column >= p_.y_channels) return decltype(visit(0, 0, sums))();
          return visit(tap_ * p_.x_channels + row, column, sums);
        });
  }

  static JAX_OPS_DEVICE int WarpTop() { return Warp() / 2 * kWarpRows; }
  static JAX_OPS_DEVICE int WarpLeft() { return Warp() % 2 * kWarpColumns; }
  static JAX_OPS_DEVICE Pair* Pairs() { return SharedAt<Pair>(kStagesBytes); }
  static JAX_OPS_DEVICE int* Counts() { return reinterpret_cast<int*>(Pairs() + kListed); }

  // Lists the tap's pairs among kListed rows, in order, and returns their number.
  JAX_OPS_DEVICE int ListPairs(int64_t first, int64_t end) const {
    const int32_t* column = p_.table + p_.members[member_][kTable] + tap_;
    first += Warp() * kEntriesPerThread * kWarp + Lane();
    int32_t entries[kEntriesPerThread];
    JAX_OPS_UNROLL
    for (int index = 0; index < kEntriesPerThread; ++index) {
      const int64_t row = first + index * kWarp;
      entries[index] = row < end ? column[row * p_.taps] : -1;
    }
    int own = 0;
    JAX_OPS_UNROLL
    for (int32_t entry : entries) own += CountBits(Ballot(p_.IsRow(entry)));
    if (Lane() == 0) StoreShared(Counts() + Warp(), own);
    SyncBlock();
    int place = 0, total = 0;
    JAX_OPS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == Warp()) place = total;
      total += LoadShared(Counts() + warp);
    }
    JAX_OPS_UNROLL
    for (int index = 0; index < kEntriesPerThread; ++index) {
      const uint32_t present = Ballot(p_.IsRow(entries[index]));
      if (present >> Lane() & 1) {
        StoreShared(Pairs() + place + CountEarlier(present),
                    {entries[index], int32_t(first + index * kWarp)});
      }
      place += CountBits(present);
    }
    SyncBlock();
    return Uniform(total);
  }

  JAX_OPS_DEVICE void AddPairs(int count) {
    constexpr int kPacketsInRow = kSide / kPacket<S>, kRowsAtOnce = Shape::kThreads / kPacketsInRow;
    static_assert(kDepth % kRowsAtOnce == 0 && kListed % kDepth == 0);
    const auto offsets = p_.members[member_];
    const int top = RowOfPacket<kPacketsInRow, kPitch / kPacket<S>>(ThreadIndex());
    const int left = ThreadIndex() % kPacketsInRow * kPacket<S>;
    const bool in_x = top_ + left < plan_.x.pitch, in_y = left_ + left < plan_.y.pitch;
    const S* x = plan_.x.Of(offsets[kX]) + (in_x ? top_ + left : 0);
    const S* y = plan_.y.Of(offsets[kY]) + (in_y ? left_ + left : 0);
    const int x_bytes = plan_.x.pitch * sizeof(S), y_bytes = plan_.y.pitch * sizeof(S);
    // A thread beyond the channels copies only zeros.
    const int x_count = in_x ? count : 0, y_count = in_y ? count : 0;
    int next = Kept(top);
    const int own_place = Kept<int>((top * kPitch + left) * sizeof(S));
    const auto starts =
        tile_.template ColumnStarts<kPitch>(WarpTop(), kDepth * kPitch + WarpLeft());
    const bool needed = top_ + WarpTop() < p_.x_channels && left_ + WarpLeft() < p_.y_channels;

    const auto load = [&](int stage) {
      // Reading shared memory between two copies would cost idle instructions.
      Pair pairs[kDepth / kRowsAtOnce];
      JAX_OPS_UNROLL
      for (int row = 0; row < kDepth; row += kRowsAtOnce)
        pairs[row / kRowsAtOnce] = LoadShared(Pairs() + next + row);
      S* to = SharedAt<S>(stage + own_place);
      JAX_OPS_UNROLL
      for (int row = 0; row < kDepth; row += kRowsAtOnce) {
        // Past the last pair the list holds anything, and nothing is read by it.
        const Pair pair = pairs[row / kRowsAtOnce];
        CopyAsync(to + row * kPitch, RowAt(x, pair.x_row, x_bytes), row < x_count - next);
        CopyAsync(to + (kDepth + row) * kPitch, RowAt(y, pair.y_row, y_bytes),
                  row < y_count - next);
      }
      next += kDepth;
      return needed;
    };
    Pipeline<Shape::kStages, kStageBytes>(int(CeilDiv(count, kDepth)), load, [&](int stage) {
      tile_.template AddColumnsByColumns<kDepth, kPitch>(starts.In(stage));
    });
  }

  const Problem& p_;
  const Plan<S>& plan_;
  int64_t member_, split_, tap_;
  int top_, left_;
  WarpTile<Math, kWarpRows / 16, kWarpColumns / 8> tile_;
};

template <typename Math, int kSide>
__global__ void __launch_bounds__(BlockShape<kSide>::kThreads, kLeastBlocks)
    SumWeightGradient(const __grid_constant__ Problem p,
                      const __grid_constant__ Plan<typename Math::S> plan) {
  if (BlockShape<kSide>::IsCompiled()) Block<Math, kSide>(p, plan, BlockIndex()).Run();
}

template <typename Math, int kSide>
void LaunchWeightGradient(const Problem& p, Stream& stream) {
  using S = typename Math::S;
  Plan<S> plan;
  plan.x = AsRows<S>(p.x, p.dtype, p.x_size, p.x_channels, stream);
  plan.y = AsRows<S>(p.y, p.dtype, p.y_size, p.y_channels, stream);
  plan.down = CeilDiv(p.x_channels, kSide);
  plan.across = CeilDiv(p.y_channels, kSide);
  const int64_t tiles = p.members.size() * p.taps * plan.down * plan.across;
  // Small tiles wait on their gathers, so more of them should share a multiprocessor.
  const int64_t wanted = Multiprocessors() * (kSide == 128 ? 4 : 8);
  const int64_t splits = Greatest(Least(wanted / tiles, p.y_rows / 256), 1);
  plan.out = MakeOutput<Wide<S>>(p, p.weight, p.weight_dtype, p.taps * p.x_channels, p.y_channels,
                                 splits, stream);
  Launch<SumWeightGradient<Math, kSide>>(
      stream,
      {tiles * splits, BlockShape<kSide>::kThreads, Block<Math, kSide>::kSharedBytes,
       /*loops=*/false},
      p, plan);
  FinishSplits(p, plan.out, stream);
}

void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, Pass::kWeightGradient);
  if (p.weight_size == 0) return;
  WithTile(stream, p.dtype, p.exact, Least(p.x_channels, p.y_channels),
           [&]<typename Math, int kSide>() { LaunchWeightGradient<Math, kSide>(p, stream); });
}

const Registration<Stream> weight_gradient("sparse_conv_weight_gradient", Run);

}  // namespace
}  // namespace jax_ops::sparse_conv
