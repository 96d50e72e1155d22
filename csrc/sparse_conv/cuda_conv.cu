// Sparse convolution and its transpose on CUDA, as implicit GEMM. A block owns 128 rows of the
// result, 32 to a warp. It gathers straight into shared memory, for the taps that its rows have.
#include "sparse_conv/cuda_operands.cuh"
#include "sparse_conv/cuda_reverse.cuh"
#include "sparse_conv/cuda_tile.cuh"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kRows = kTileThreads;
constexpr int kTapGroup = 32;     // Taps whose presence fits in one mask.
constexpr int kSlabPackets = 4;   // Of each row, in one stage.
constexpr int kPitchPackets = 5;  // An odd number, so that ldmatrix meets no bank twice.

template <typename S>
struct Plan {
  bool transposed;
  Rows<S> source;
  const S* weights;        // (matrices, padded_columns, source.pitch)
  ReversedTable reversed;  // Null unless the table had to be turned round.
  Output<Wide<S>> out;
  int64_t down, across, padded_columns;
};

// Puts the summed axis last, and pads with zeros.
template <typename S>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    PackWeights(const __grid_constant__ Problem p, const __grid_constant__ Plan<S> plan,
                int64_t rows, S* packed) {
  const int64_t depth = plan.source.channels, columns = plan.out.columns;
  for (Cursor at(GridThread(), GridThreads(), plan.source.pitch); at.row < rows; at.Advance()) {
    const int64_t matrix = at.row / plan.padded_columns, column = at.row % plan.padded_columns;
    const int64_t index =
        matrix * depth * columns +
        (plan.transposed ? column * depth + at.column : at.column * columns + column);
    packed[at.row * plan.source.pitch + at.column] =
        column < columns && at.column < depth ? ReadAs<S>(p.weight, p.weight_dtype, index) : S{};
  }
}

template <typename Math, int kColumns>
class Block {
 public:
  using S = typename Math::S;
  using A = Wide<S>;

  static constexpr int kDepth = kSlabPackets * kPacket<S>, kPitch = kPitchPackets * kPacket<S>;
  static constexpr int kStageSize = (kRows + kColumns) * kPitch;
  static constexpr int kStagesBytes = kStages * kStageSize * sizeof(S);
  static_assert(kWarps * kStagingSize<kColumns / 8> * sizeof(A) <= kStagesBytes);

  static int SharedBytes(int64_t taps) {
    return kStagesBytes + (kWarps + Least(taps, kTapGroup) * kRows) * sizeof(int32_t);
  }

  JAX_OPS_DEVICE Block(const Problem& p, const Plan<S>& plan, int64_t task) : p_(p), plan_(plan) {
    left_ = task % plan.across * kColumns;
    task /= plan.across;
    split_ = task % plan.out.splits;
    task /= plan.out.splits;
    top_ = task % plan.down * kRows;
    member_ = task / plan.down;
  }

  JAX_OPS_DEVICE void Run() {
    const int64_t end = plan_.source.channels ? (split_ + 1) * p_.taps / plan_.out.splits : 0;
    for (int64_t first = split_ * p_.taps / plan_.out.splits; first < end; first += kTapGroup) {
      const int taps = Least<int64_t>(end - first, kTapGroup);
      // A reversed table's lists take a round for each of their entries.
      for (bool begun = false; !begun || plan_.reversed.heads; begun = true) {
        const uint32_t own = begun ? FollowLists(first, taps) : ReadTable(first, taps);
        const uint32_t any = OfAllWarps(own);
        AddTaps(first, own, any);
        if (!any) break;
      }
    }
    WriteTile<A, 2, kColumns / 8>(tile_, [&](int row, int column, const Packet<A>& sums) {
      const int64_t at = top_ + Warp() * kWarp + row;
      if (at < plan_.out.rows && left_ + column < plan_.out.columns) {
        plan_.out.Write(p_, member_, split_, at, left_ + column, sums);
      }
    });
    SyncBlock();
  }

 private:
  static JAX_OPS_DEVICE S* Stage(int stage) {
    return reinterpret_cast<S*>(SharedMemory()) + stage * kStageSize;
  }
  static JAX_OPS_DEVICE uint32_t* Masks() {
    return reinterpret_cast<uint32_t*>(SharedMemory() + kStagesBytes);
  }
  // The source row of each of the block's rows for a tap, or -1.
  static JAX_OPS_DEVICE int32_t* Sources(int tap) {
    return reinterpret_cast<int32_t*>(Masks() + kWarps) + tap * kRows;
  }

  // Each thread sets its row's sources. Returns a bit for each tap that the warp has.
  template <typename Source>
  static JAX_OPS_DEVICE uint32_t SetSources(int taps, Source source) {
    uint32_t mask = 0;
    for (int tap = 0; tap < taps; ++tap) {
      const int32_t row = source(tap);
      Sources(tap)[ThreadIndex()] = row;
      mask |= uint32_t{row >= 0} << tap;
    }
    JAX_OPS_UNROLL
    for (int step = 1; step < kWarp; step *= 2) mask |= ShuffleXor(mask, step);
    return mask;
  }

  JAX_OPS_DEVICE uint32_t ReadTable(int64_t first, int taps) const {
    const int64_t row = top_ + ThreadIndex();
    const bool reversed = plan_.reversed.heads, mirrored = plan_.transposed && !reversed;
    const int32_t* table = reversed ? plan_.reversed.heads + member_ * p_.x_rows * p_.taps
                                    : p_.table + p_.members[member_][kTable];
    const int32_t* entries = table + row * p_.taps + (mirrored ? p_.taps - 1 - first : first);
    return SetSources(taps, [&](int tap) {
      const int32_t entry = row < plan_.out.rows ? entries[mirrored ? -tap : tap] : -1;
      return reversed || p_.IsRow(entry) ? entry : -1;
    });
  }

  JAX_OPS_DEVICE uint32_t FollowLists(int64_t first, int taps) const {
    const int32_t* repeats = plan_.reversed.repeats + member_ * p_.taps + first;
    const int32_t* next = plan_.reversed.next + member_ * p_.y_rows * p_.taps + first;
    return SetSources(taps, [&](int tap) {
      const int32_t row = Sources(tap)[ThreadIndex()];
      return row >= 0 && repeats[tap] >= 0 ? next[row * p_.taps + tap] : -1;
    });
  }

  static JAX_OPS_DEVICE uint32_t OfAllWarps(uint32_t own) {
    if (Lane() == 0) Masks()[Warp()] = own;
    SyncBlock();
    uint32_t any = 0;
    JAX_OPS_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) any |= Masks()[warp];
    return any;
  }

  // Walks the slabs of channels of each tap in a mask.
  struct Step {
    uint32_t taps;
    int channel = 0;

    JAX_OPS_DEVICE int Tap() const { return LowestBit(taps); }
    JAX_OPS_DEVICE void Advance(int pitch) {
      channel += kDepth;
      if (channel >= pitch) channel = 0, taps &= taps - 1;
    }
  };

  JAX_OPS_DEVICE void AddTaps(int64_t first, uint32_t own, uint32_t any) {
    const int pitch = plan_.source.pitch;
    const auto offsets = p_.members[member_];
    const S* source = plan_.source.Of(plan_.transposed ? offsets[kY] : offsets[kX]);
    const int64_t matrix = offsets[kWeight] / (p_.x_channels * p_.y_channels) + first;
    const int64_t matrix_size = plan_.padded_columns * pitch;
    const S* weights = plan_.weights + matrix * matrix_size + left_ * pitch;
    Step loading = {any}, computing = {any};

    const auto load = [&](int stage) {
      constexpr int kRowsAtOnce = kTileThreads / kSlabPackets;
      const int top = ThreadIndex() / kSlabPackets,
                left = ThreadIndex() % kSlabPackets * kPacket<S>;
      const bool inside = loading.channel + left < pitch;
      const int channel = inside ? loading.channel + left : 0;
      S* to = Stage(stage) + top * kPitch + left;
      JAX_OPS_UNROLL
      for (int row = 0; row < kRows; row += kRowsAtOnce) {
        const int64_t from = Sources(loading.Tap())[top + row];
        // An absent row reads nothing, but its address should still be a valid one.
        CopyAsync(to + row * kPitch, from >= 0 ? source + from * pitch + channel : weights,
                  inside && from >= 0);
      }
      const S* from = weights + loading.Tap() * matrix_size + int64_t{top} * pitch + channel;
      JAX_OPS_UNROLL
      for (int row = 0; row < kColumns; row += kRowsAtOnce) {
        CopyAsync(to + (kRows + row) * kPitch, from + int64_t{row} * pitch, inside);
      }
      loading.Advance(pitch);
    };
    Pipeline(CountBits(any) * int(CeilDiv(pitch, kDepth)), load, [&](int stage) {
      if (own >> computing.Tap() & 1) {
        tile_.template AddRowsByRows<kDepth, kPitch>(Stage(stage) + Warp() * kWarp * kPitch,
                                                     Stage(stage) + kRows * kPitch);
      }
      computing.Advance(pitch);
    });
  }

  const Problem& p_;
  const Plan<S>& plan_;
  int64_t member_, split_, top_, left_;
  WarpTile<Math, 2, kColumns / 8> tile_;
};

template <typename Math, int kColumns>
__global__ void __launch_bounds__(kTileThreads, kLeastBlocks)
    Convolve(const __grid_constant__ Problem p, const __grid_constant__ Plan<typename Math::S> plan,
             int64_t tasks) {
  for (int64_t task = BlockIndex(); task < tasks; task += GridSize()) {
    Block<Math, kColumns>(p, plan, task).Run();
  }
}

template <typename Math, int kColumns>
void LaunchConvolution(const Problem& p, bool transposed, Stream& stream) {
  using S = typename Math::S;
  const int64_t rows = transposed ? p.x_rows : p.y_rows;
  const int64_t columns = transposed ? p.x_channels : p.y_channels;
  Plan<S> plan = {};
  plan.transposed = transposed;
  plan.down = CeilDiv(rows, kRows);
  plan.across = CeilDiv(columns, kColumns);
  plan.padded_columns = plan.across * kColumns;
  const int64_t tiles = p.members.size() * plan.down * plan.across;
  if (tiles == 0) return;
  plan.source = transposed ? AsRows<S>(p.y, p.dtype, p.y_size, p.y_channels, stream)
                           : AsRows<S>(p.x, p.dtype, p.x_size, p.x_channels, stream);
  if (transposed && !p.symmetric) plan.reversed = Reverse(p, stream);
  // With too few tiles to fill the card, each takes only some of the taps.
  const int64_t splits = Greatest(Least(2 * kMultiprocessors / tiles, p.taps), 1);
  plan.out = MakeOutput<Wide<S>>(p, transposed ? p.x : p.y, p.dtype, rows, columns, splits, stream);

  const int64_t matrices = p.weight_size / Greatest(p.x_channels * p.y_channels, 1);
  const int64_t weight_rows = matrices * plan.padded_columns;
  S* packed = stream.Scratch<S>(weight_rows * plan.source.pitch);
  plan.weights = packed;
  Launch(stream, PackWeights<S>, GridFor(weight_rows * plan.source.pitch), p, plan, weight_rows,
         packed);
  Launch(stream, Convolve<Math, kColumns>,
         {tiles * splits, kTileThreads, Block<Math, kColumns>::SharedBytes(p.taps)}, p, plan,
         tiles * splits);
  FinishSplits(p, plan.out, stream);
}

template <Pass kPass>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass);
  const bool transposed = kPass == Pass::kTransposed;
  // Beside a float32 weight, half-precision features are widened.
  WithTile(
      p.weight_dtype, p.exact, transposed ? p.x_channels : p.y_channels,
      [&]<typename Math, int kSide>() { LaunchConvolution<Math, kSide>(p, transposed, stream); });
}

const Registration<Stream> forward("sparse_conv_forward", Run<Pass::kForward>);
const Registration<Stream> transposed("sparse_conv_transposed", Run<Pass::kTransposed>);

}  // namespace
}  // namespace jax_ops::sparse_conv
