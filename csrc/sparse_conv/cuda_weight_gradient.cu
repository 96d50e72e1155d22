// The weight gradient of sparse convolution on CUDA. A block sums a square of one tap's matrix over
// one split of the rows. It lists the pairs that exist, so absent ones cost no arithmetic.
#include "sparse_conv/cuda_operands.cuh"
#include "sparse_conv/cuda_tile.cuh"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kEntriesPerThread = 8;
constexpr int kListed = kEntriesPerThread * kTileThreads;  // Rows of the table, listed at a time.

template <typename S>
struct Plan {
  Rows<S> x, y;
  Output<Wide<S>> out;  // Its rows are the taps' matrices, one below the other.
  int64_t down, across;
};

struct Pair {
  int32_t x_row, y_row;
};

// Four warps, two by two.
template <typename Math, int kSide>
class Block {
 public:
  using S = typename Math::S;
  using A = Wide<S>;

  static constexpr int kDepth = (kSide == 32 ? 8 : 4) * kPacket<S>;  // Pairs in one stage.
  static constexpr int kPitch = kSide + 8;                           // Spreads rows over the banks.
  static constexpr int kStageSize = 2 * kDepth * kPitch;
  static constexpr int kStagesBytes = kStages * kStageSize * sizeof(S);
  static constexpr int kSharedBytes = kStagesBytes + kListed * sizeof(Pair) + kWarps * sizeof(int);
  static_assert(kWarps * kStagingSize<kSide / 16> * sizeof(A) <= kStagesBytes);

  // Taps change fastest, so that blocks which run together read the same rows.
  JAX_OPS_DEVICE Block(const Problem& p, const Plan<S>& plan, int64_t task) : p_(p), plan_(plan) {
    tap_ = task % p.taps;
    task /= p.taps;
    left_ = task % plan.across * kSide;
    task /= plan.across;
    top_ = task % plan.down * kSide;
    task /= plan.down;
    split_ = task % plan.out.splits;
    member_ = task / plan.out.splits;
  }

  JAX_OPS_DEVICE void Run() {
    const int64_t end = (split_ + 1) * p_.y_rows / plan_.out.splits;
    for (int64_t first = split_ * p_.y_rows / plan_.out.splits; first < end; first += kListed) {
      AddPairs(ListPairs(first, end));
    }
    WriteTile<A, kSide / 32, kSide / 16>(tile_, [&](int row, int column, const Packet<A>& sums) {
      row += top_ + WarpTop();
      column += left_ + WarpLeft();
      if (row < p_.x_channels && column < p_.y_channels) {
        plan_.out.Write(p_, member_, split_, tap_ * p_.x_channels + row, column, sums);
      }
    });
    SyncBlock();
  }

 private:
  static JAX_OPS_DEVICE int WarpTop() { return Warp() / 2 * (kSide / 2); }
  static JAX_OPS_DEVICE int WarpLeft() { return Warp() % 2 * (kSide / 2); }
  static JAX_OPS_DEVICE S* Stage(int stage) {
    return reinterpret_cast<S*>(SharedMemory()) + stage * kStageSize;
  }
  static JAX_OPS_DEVICE Pair* Pairs() {
    return reinterpret_cast<Pair*>(SharedMemory() + kStagesBytes);
  }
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
    if (Lane() == 0) Counts()[Warp()] = own;
    SyncBlock();
    int place = 0, total = 0;
    JAX_OPS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == Warp()) place = total;
      total += Counts()[warp];
    }
    JAX_OPS_UNROLL
    for (int index = 0; index < kEntriesPerThread; ++index) {
      const uint32_t present = Ballot(p_.IsRow(entries[index]));
      if (present >> Lane() & 1) {
        Pairs()[place + CountBits(present & ((1u << Lane()) - 1))] = {
            entries[index], int32_t(first + index * kWarp)};
      }
      place += CountBits(present);
    }
    SyncBlock();
    return total;
  }

  JAX_OPS_DEVICE void AddPairs(int count) {
    constexpr int kPacketsInRow = kSide / kPacket<S>, kRowsAtOnce = kTileThreads / kPacketsInRow;
    static_assert(kDepth % kRowsAtOnce == 0);
    const auto offsets = p_.members[member_];
    const int top = ThreadIndex() / kPacketsInRow,
              left = ThreadIndex() % kPacketsInRow * kPacket<S>;
    const bool in_x = top_ + left < plan_.x.pitch, in_y = left_ + left < plan_.y.pitch;
    const S* x = plan_.x.Of(offsets[kX]) + (in_x ? top_ + left : 0);
    const S* y = plan_.y.Of(offsets[kY]) + (in_y ? left_ + left : 0);
    int next = top;

    const auto load = [&](int stage) {
      S* to = Stage(stage) + top * kPitch + left;
      JAX_OPS_UNROLL
      for (int row = 0; row < kDepth; row += kRowsAtOnce) {
        const bool present = next + row < count;
        const Pair pair = Pairs()[present ? next + row : 0];
        CopyAsync(to + row * kPitch, x + int64_t{pair.x_row} * plan_.x.pitch, present && in_x);
        CopyAsync(to + (kDepth + row) * kPitch, y + int64_t{pair.y_row} * plan_.y.pitch,
                  present && in_y);
      }
      next += kDepth;
    };
    const bool needed = top_ + WarpTop() < p_.x_channels && left_ + WarpLeft() < p_.y_channels;
    Pipeline(int(CeilDiv(count, kDepth)), load, [&](int stage) {
      if (!needed) return;
      tile_.template AddColumnsByColumns<kDepth, kPitch>(
          Stage(stage) + WarpTop(), Stage(stage) + kDepth * kPitch + WarpLeft());
    });
  }

  const Problem& p_;
  const Plan<S>& plan_;
  int64_t member_, split_, tap_;
  int top_, left_;
  WarpTile<Math, kSide / 32, kSide / 16> tile_;
};

template <typename Math, int kSide>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks)
    SumWeightGradient(const __grid_constant__ Problem p,
                      const __grid_constant__ Plan<typename Math::S> plan, int64_t tasks) {
  for (int64_t task = BlockIndex(); task < tasks; task += GridSize()) {
    Block<Math, kSide>(p, plan, task).Run();
  }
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
  const int64_t wanted = kMultiprocessors * (kSide == 128 ? 4 : 8);
  const int64_t splits = Greatest(Least(wanted / tiles, p.y_rows / 256), 1);
  plan.out = MakeOutput<Wide<S>>(p, p.weight, p.weight_dtype, p.taps * p.x_channels, p.y_channels,
                                 splits, stream);
  Launch(stream, SumWeightGradient<Math, kSide>,
         {tiles * splits, kTileThreads, Block<Math, kSide>::kSharedBytes}, p, plan, tiles * splits);
  FinishSplits(p, plan.out, stream);
}

void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, Pass::kWeightGradient);
  if (p.weight_size == 0) return;
  WithTile(p.dtype, p.exact, Least(p.x_channels, p.y_channels),
           [&]<typename Math, int kSide>() { LaunchWeightGradient<Math, kSide>(p, stream); });
}

const Registration<Stream> weight_gradient("sparse_conv_weight_gradient", Run);

}  // namespace
}  // namespace jax_ops::sparse_conv
