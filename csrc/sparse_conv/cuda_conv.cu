// Sparse convolution and its transpose on CUDA, as implicit GEMM. A block owns 128 rows of the
// result, and a warp 32 of them. It gathers straight into shared memory, for the taps that its rows
// have.
#include "sparse_conv/cuda_operands.cuh"
#include "sparse_conv/cuda_reverse.cuh"
#include "sparse_conv/cuda_tile.cuh"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kRows = 128, kWarpsDown = kRows / kWarp;
// The most products that are summed before the sums are set aside. Truncation then takes a tenth of
// what rounding to TF32 or float16 may, and 27 taps of 128 channels are still summed in one go.
constexpr int kLongestSum = 4096;

template <typename S>
struct Plan {
  bool transposed;
  Rows<S> source;
  const Packet<S>* weights;  // (matrices, across, packets in a row of the source, a tile's columns)
  ReversedTable reversed;    // Null unless the table had to be turned round.
  Output<Wide<S>> out;
  int64_t down, across;
};

// Lays the weights out as the tiles read them, padded with zeros. TF32 is rounded here, once.
template <typename Math>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    PackWeights(const __grid_constant__ Problem p,
                const __grid_constant__ Plan<typename Math::S> plan, int64_t tiles,
                int tile_columns, Packet<typename Math::S>* packed) {
  using S = typename Math::S;
  const int64_t depth = plan.source.channels, columns = plan.out.columns;
  const int64_t in_tile = int64_t{plan.source.pitch} / kPacket<S> * tile_columns;
  for (Cursor at(GridThread(), GridThreads(), in_tile); at.row < tiles; at.Advance()) {
    const int64_t matrix = at.row / plan.across, top = at.column / tile_columns * kPacket<S>;
    const int64_t column = at.row % plan.across * tile_columns + at.column % tile_columns;
    Packet<S> packet = {};
    JAX_OPS_UNROLL
    for (int index = 0; index < kPacket<S>; ++index) {
      const int64_t k = top + index;
      if (column >= columns || k >= depth) continue;
      const int64_t within = plan.transposed ? column * depth + k : k * columns + column;
      packet.at[index] = static_cast<const S*>(p.weight)[matrix * depth * columns + within];
    }
    uint32_t words[4];
    memcpy(words, &packet, sizeof(packet));
    if (sizeof(S) == 4 && Math::UsesTensorCores()) {
      JAX_OPS_UNROLL
      for (uint32_t& word : words) word = RoundToTf32(word);
    }
    StoreAligned(packed + at.row * in_tile + at.column, words);
  }
}

// Which tile a block computes, and over which split of the taps.
struct Task {
  uint32_t member, down, across, split;
  JAX_OPS_DEVICE int64_t top() const { return int64_t{down} * kRows; }
};

template <typename Math, int kColumns>
class Block {
 public:
  using S = typename Math::S;
  using A = Wide<S>;
  using Shape = BlockShape<kColumns>;

  static constexpr int kSlab = Shape::kSlabPackets;  // Of each row, in one stage.
  // The rows' slab, and after it the weights'.
  static constexpr int kStageBytes = (kRows + kColumns) * kSlab * sizeof(Packet<S>);
  static constexpr int kStagesBytes = Shape::kStages * kStageBytes;
  static constexpr int kSourcesStart = kStagesBytes + sizeof(Task) + kWarpsDown * sizeof(uint32_t);
  static constexpr int kWarpColumns = kColumns * kWarpsDown / Shape::kWarps;
  static_assert(Shape::kWarps * kStagingSize<kWarpColumns / 8> * sizeof(A) <= kStagesBytes);
  // Taps whose presence fits in one mask, and whose sources leave room for eight warps.
  static constexpr int kTapGroup = kColumns == 64 ? 16 : 32;

  static int SharedBytes(int64_t taps) {
    return kSourcesStart + Least(taps, kTapGroup) * kRows * sizeof(int32_t);
  }

  JAX_OPS_DEVICE Block(const Problem& p, const Plan<S>& plan, uint32_t number)
      : p_(p), plan_(plan) {
    const auto take = [&](uint32_t count) {
      const uint32_t place = number % count;
      number /= count;
      return place;
    };
    const uint32_t across = take(plan.across), split = take(plan.out.splits),
                   down = take(plan.down);
    if (ThreadIndex() == 0) StoreShared(OwnTask(), {number, down, across, split});
    SyncBlock();
  }

  JAX_OPS_DEVICE void Run() {
    const int64_t split = Uniform(LoadShared(OwnTask()).split);
    const int end = plan_.source.channels ? (split + 1) * p_.taps / plan_.out.splits : 0;
    for (int first = split * p_.taps / plan_.out.splits; first < end; first += kTapGroup) {
      const int taps = Least(end - first, kTapGroup);
      // A reversed table's lists take a round for each of their entries.
      for (bool begun = false; !begun || plan_.reversed.heads; begun = true) {
        if (ThreadIndex() < kRows) begun ? FollowLists(first, taps) : ReadTable(first, taps);
        SyncBlock();
        if (!AddTaps(first)) break;
      }
    }
    VisitSums([&](const Task& task, int64_t row, int64_t column, Packet<A> sums) {
      if (has_aside_) Add(sums, plan_.out.Aside(task.member, task.split, row, column));
      plan_.out.Write(p_, task.member, task.split, row, column, sums);
    });
  }

 private:
  static constexpr int kMostSteps = kLongestSum / (kSlab * kPacket<S>);

  // As VisitTile, by the rows and columns of the result, and only within it.
  template <typename Visit>
  JAX_OPS_DEVICE void VisitSums(Visit visit) {
    const Task task = LoadShared(OwnTask());
    const int64_t top = task.top() + WarpDown() * kWarp;
    const int64_t left = int64_t{task.across} * kColumns + WarpLeft();
    VisitTile<A, 2, kWarpColumns / 8>(tile_, [&](int row, int column, const Packet<A>& sums) {
      if (top + row >= plan_.out.rows || left + column >= plan_.out.columns) {
        return decltype(visit(task, 0, 0, sums))();
      }
      return visit(task, top + row, left + column, sums);
    });
  }

  JAX_OPS_DEVICE void SetSumsAside() {
    VisitSums([&](const Task& task, int64_t row, int64_t column, const Packet<A>& sums) {
      return plan_.out.SetAside(task.member, task.split, row, column, sums, has_aside_);
    });
    SyncBlock();  // The stages are filled next, and the sums went through them.
    steps_ = 0;
    has_aside_ = true;
  }

  static JAX_OPS_DEVICE int WarpDown() { return Warp() % kWarpsDown; }
  static JAX_OPS_DEVICE int WarpLeft() { return Warp() / kWarpsDown * kWarpColumns; }
  // It lies in shared memory, or all that follows from it would hold registers in the main loop.
  static JAX_OPS_DEVICE Task* OwnTask() { return SharedAt<Task>(kStagesBytes); }
  // For each 32 rows, a bit for each tap that they have.
  static JAX_OPS_DEVICE uint32_t* Masks() { return reinterpret_cast<uint32_t*>(OwnTask() + 1); }
  // The source row of each of the block's rows for a tap, or -1.
  static JAX_OPS_DEVICE int32_t* Sources(int tap) {
    return SharedAt<int32_t>(kSourcesStart) + tap * kRows;
  }

  // Each thread sets its row's sources, and each warp its mask.
  template <typename Source>
  static JAX_OPS_DEVICE void SetSources(int taps, Source source) {
    uint32_t mask = 0;
    for (int tap = 0; tap < taps; ++tap) {
      const int32_t row = source(tap);
      StoreShared(Sources(tap) + ThreadIndex(), row);
      mask |= uint32_t{row >= 0} << tap;
    }
    JAX_OPS_UNROLL
    for (int step = 1; step < kWarp; step *= 2) mask |= ShuffleXor(mask, step);
    if (Lane() == 0) StoreShared(Masks() + Warp(), mask);
  }

  JAX_OPS_DEVICE void ReadTable(int first, int taps) const {
    const Task task = LoadShared(OwnTask());
    const int64_t member = task.member, row = task.top() + ThreadIndex();
    const bool reversed = plan_.reversed.heads, mirrored = plan_.transposed && !reversed;
    const int32_t* table = reversed ? plan_.reversed.heads + member * p_.x_rows * p_.taps
                                    : p_.table + p_.members[member][kTable];
    const int32_t* entries = table + row * p_.taps + (mirrored ? p_.taps - 1 - first : first);
    SetSources(taps, [&](int tap) {
      const int32_t entry = row < plan_.out.rows ? entries[mirrored ? -tap : tap] : -1;
      return reversed || p_.IsRow(entry) ? entry : -1;
    });
  }

  JAX_OPS_DEVICE void FollowLists(int first, int taps) const {
    const int64_t member = LoadShared(OwnTask()).member;
    const int32_t* repeats = plan_.reversed.repeats + member * p_.taps + first;
    const int32_t* next = plan_.reversed.next + member * p_.y_rows * p_.taps + first;
    SetSources(taps, [&](int tap) {
      const int32_t row = LoadShared(Sources(tap) + ThreadIndex());
      return row >= 0 && repeats[tap] >= 0 ? next[row * p_.taps + tap] : -1;
    });
  }

  // Returns whether any row has a tap.
  JAX_OPS_DEVICE bool AddTaps(int first) {
    const uint32_t own = Uniform(LoadShared(Masks() + WarpDown()));
    uint32_t any = 0;
    JAX_OPS_UNROLL
    for (int warp = 0; warp < kWarpsDown; ++warp) any |= LoadShared(Masks() + warp);
    any = Uniform(any);

    // A thread copies one packet of some rows, and a warp one packet of all the weights.
    static_assert(Shape::kWarps == kSlab);
    const int packets = plan_.source.pitch / kPacket<S>, row_bytes = packets * sizeof(Packet<S>);
    const int top = ThreadIndex() / kSlab, left = ThreadIndex() % kSlab;
    const int own_weight = Warp() * kColumns + Lane();
    const Task task = LoadShared(OwnTask());
    const auto offsets = p_.members[task.member];
    const S* source =
        plan_.source.Of(plan_.transposed ? offsets[kY] : offsets[kX]) + left * kPacket<S>;
    const int64_t matrix = offsets[kWeight] / (p_.x_channels * p_.y_channels) + first;
    const Packet<S>* weights =
        plan_.weights + (matrix * plan_.across + task.across) * packets * kColumns + own_weight;
    const int in_matrix = int(plan_.across) * packets;  // In packets of all a tile's columns.
    const int rows_to = Kept(16 * Swizzled<kSlab>(top, left)),
              weights_to = Kept(16 * (kRows * kSlab + own_weight));
    const int sources = Kept<int>(kSourcesStart + top * sizeof(int32_t));
    const int rows_end = Kept(packets - left), weights_end = Kept(packets - Warp());
    const auto starts = tile_.template RowStarts<kSlab, kColumns>(WarpDown() * kWarp * kSlab,
                                                                  kRows * kSlab + WarpLeft());
    uint32_t taps = any;  // Those that are still to load, from `packet` of the first on.
    int packet = 0;

    const auto load = [&](int stage) {
      constexpr int kRowsAtOnce = Shape::kThreads / kSlab;
      const uint32_t bit = taps & -taps;
      const int tap = HighestBit(bit);
      // Reading shared memory between two copies would cost idle instructions.
      int32_t rows[kRows / kRowsAtOnce];
      JAX_OPS_UNROLL
      for (int turn = 0; turn < kRows / kRowsAtOnce; ++turn)
        rows[turn] = LoadShared(SharedAt<int32_t>(sources) + tap * kRows + turn * kRowsAtOnce);
      const S* slab = RowAt(source, packet, 16);
      Packet<S>* to = SharedAt<Packet<S>>(stage + rows_to);
      JAX_OPS_UNROLL
      for (const int32_t row : rows) {
        CopyAsync(to, RowAt(slab, row, row_bytes), packet < rows_end && row >= 0);
        to += kRowsAtOnce * kSlab;
      }
      const Packet<S>* from = RowAt(weights, tap * in_matrix + packet, 16 * kColumns);
      to = SharedAt<Packet<S>>(stage + weights_to);
      JAX_OPS_UNROLL
      for (int at = 0; at < kColumns; at += kWarp)
        CopyAsync(to + at, from + at, packet < weights_end);
      packet += kSlab;
      if (packet >= packets) packet = 0, taps ^= bit;
      return own & bit;
    };
    int to_do = CountBits(any) * int(CeilDiv(packets, kSlab));
    // Even with nothing to do, the pipeline's barrier must keep the masks until all have read them.
    do {
      if (steps_ == kMostSteps) SetSumsAside();
      const int steps = Uniform(Least(to_do, kMostSteps - steps_));
      to_do -= steps;
      steps_ += steps;
      Pipeline<Shape::kStages, kStageBytes>(steps, load, [&](int stage) {
        tile_.template AddRowsByRows<kSlab, kColumns>(starts.In(stage));
      });
    } while (to_do > 0);
    return any;
  }

  const Problem& p_;
  const Plan<S>& plan_;
  WarpTile<Math, 2, kWarpColumns / 8> tile_;
  int steps_ = 0;  // Since the sums were last set aside.
  bool has_aside_ = false;
};

template <typename Math, int kColumns>
__global__ void __launch_bounds__(BlockShape<kColumns>::kThreads, kLeastBlocks)
    Convolve(const __grid_constant__ Problem p,
             const __grid_constant__ Plan<typename Math::S> plan) {
  if (BlockShape<kColumns>::IsCompiled()) Block<Math, kColumns>(p, plan, BlockIndex()).Run();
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
  const int64_t tiles = p.members.size() * plan.down * plan.across;
  if (tiles == 0) return;
  plan.source = transposed ? AsRows<S>(p.y, p.dtype, p.y_size, p.y_channels, stream)
                           : AsRows<S>(p.x, p.dtype, p.x_size, p.x_channels, stream);
  if (transposed && !p.symmetric) plan.reversed = Reverse(p, stream);
  // With too few tiles to fill the card, each takes only some of the taps.
  const int64_t splits = Greatest(Least(2 * Multiprocessors() / tiles, p.taps), 1);
  plan.out = MakeOutput<Wide<S>>(p, transposed ? p.x : p.y, p.dtype, rows, columns, splits, stream);

  const int64_t matrices = p.weight_size / Greatest(p.x_channels * p.y_channels, 1);
  Require(p.taps < 1 << 30, "on CUDA, there must be fewer than 2^30 taps");
  Require(plan.across * plan.source.pitch / kPacket<S> < 1 << 26,
          "on CUDA, one tap's weights must take less than 32 GB");
  const int64_t weight_tiles = matrices * plan.across;
  const int64_t packets = weight_tiles * kColumns * plan.source.pitch / kPacket<S>;
  auto* packed = stream.Scratch<Packet<S>>(packets);
  plan.weights = packed;
  Launch<PackWeights<Math>>(stream, GridFor(packets), p, plan, weight_tiles, kColumns, packed);
  Launch<Convolve<Math, kColumns>>(stream,
                                   {tiles * splits, BlockShape<kColumns>::kThreads,
                                    Block<Math, kColumns>::SharedBytes(p.taps), /*loops=*/false},
                                   p, plan);
  FinishSplits(p, plan.out, stream);
}

template <Pass kPass>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass);
  const bool transposed = kPass == Pass::kTransposed;
  // Short rows would leave half of the widest tile's slab empty.
  const int64_t depth = transposed ? p.y_channels : p.x_channels,
                columns = transposed ? p.x_channels : p.y_channels;
  const int64_t wanted = depth * SizeOf(p.weight_dtype) <= 64 ? Least(columns, 64) : columns;
  // Beside a float32 weight, half-precision features are widened.
  WithTile(stream, p.weight_dtype, p.exact, wanted, [&]<typename Math, int kSide>() {
    LaunchConvolution<Math, kSide>(p, transposed, stream);
  });
}

const Registration<Stream> forward("sparse_conv_forward", Run<Pass::kForward>);
const Registration<Stream> transposed("sparse_conv_transposed", Run<Pass::kTransposed>);

}  // namespace
}  // namespace jax_ops::sparse_conv
