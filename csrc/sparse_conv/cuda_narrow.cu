// Convolution in narrow groups on CUDA. It is bound by its gathers, so it uses no tensor cores. A
// thread owns 16 bytes of adjacent groups, and adjacent threads read a row together.
#include "sparse_conv/cuda_operands.cuh"
#include "sparse_conv/cuda_reverse.cuh"

namespace jax_ops::sparse_conv {
namespace {

// A packet of T in the wide type, which is one or two packets.
template <typename T>
struct Widened {
  using A = Wide<T>;
  static constexpr int kParts = kPacket<T> / kPacket<A>;

  Packet<A> part[kParts];

  template <typename From>
  static JAX_OPS_DEVICE Widened Load(const From* from) {
    Widened loaded;
    JAX_OPS_UNROLL
    for (int first = 0; first < kPacket<T>; first += kPacket<From>) {
      const auto packet = LoadAligned<Packet<From>>(from + first);
      JAX_OPS_UNROLL
      for (int index = 0; index < kPacket<From>; ++index) {
        loaded[first + index] = Widen(packet.at[index]);
      }
    }
    return loaded;
  }

  JAX_OPS_DEVICE A& operator[](int index) {
    return part[index / kPacket<A>].at[index % kPacket<A>];
  }

  JAX_OPS_DEVICE void AddProduct(Widened a, Widened b) {
    JAX_OPS_UNROLL
    for (int index = 0; index < kPacket<T>; ++index) {
      (*this)[index] = Fma(a[index], b[index], (*this)[index]);
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    GatherNarrow(const __grid_constant__ Problem p, const __grid_constant__ Output<Wide<T>> out,
                 ReversedTable reversed, bool transposed) {
  using A = Wide<T>;
  const int64_t stride = transposed ? p.y_channels : p.x_channels, planes = stride / p.groups;
  const int64_t matrix = p.x_channels / p.groups * p.y_channels;
  const int64_t rows = p.members.size() * out.rows;
  for (Cursor at(GridThread(), GridThreads(), out.columns / kPacket<T>); at.row < rows;
       at.Advance()) {
    const int64_t member = at.row / out.rows, row = at.row % out.rows;
    const int64_t column = at.column * kPacket<T>, group = column % p.groups;
    const auto offsets = p.members[member];
    const T* source = transposed ? static_cast<const T*>(p.y) + offsets[kY] + group
                                 : static_cast<const T*>(p.x) + offsets[kX] + group;
    const A* weight = static_cast<const A*>(p.weight) + offsets[kWeight] +
                      (transposed ? column / p.groups * p.y_channels + group : column);
    const int64_t weight_step = transposed ? p.groups : p.y_channels;
    const int32_t* entries = reversed.heads ? reversed.heads + at.row * p.taps
                                            : p.table + offsets[kTable] + row * p.taps;
    const bool mirrored = transposed && !reversed.heads;

    Widened<T> sums = {};
    for (int64_t tap = 0; tap < p.taps; ++tap, weight += matrix) {
      int64_t entry = entries[mirrored ? p.taps - 1 - tap : tap];
      if (!reversed.heads && !p.IsRow(entry)) continue;
      while (entry >= 0) {
        for (int64_t plane = 0; plane < planes; ++plane) {
          sums.AddProduct(Widened<T>::Load(source + entry * stride + plane * p.groups),
                          Widened<T>::Load(weight + plane * weight_step));
        }
        const bool listed = reversed.heads && reversed.repeats[member * p.taps + tap] >= 0;
        entry = listed ? reversed.next[(member * p.y_rows + entry) * p.taps + tap] : -1;
      }
    }
    JAX_OPS_UNROLL
    for (int part = 0; part < Widened<T>::kParts; ++part) {
      out.Finish(p, member, row, column + part * kPacket<A>, sums.part[part]);
    }
  }
}

// A block sums `width` packets of one row of the gradient, over one split of the table's rows.
template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    SumNarrow(const __grid_constant__ Problem p, const __grid_constant__ Output<Wide<T>> out,
              int width, int64_t across, int64_t tasks) {
  using A = Wide<T>;
  constexpr int kParts = Widened<T>::kParts;
  const int64_t planes = p.x_channels / p.groups;
  const int depth = kThreads / width;
  for (int64_t task = BlockIndex(); task < tasks; task += GridSize()) {
    // Taps change before splits do, so that blocks which run together read the same rows.
    const int64_t left = task % across * width * kPacket<T>, row = task / across % out.rows;
    const int64_t split = task / across / out.rows % out.splits;
    const int64_t member = task / across / out.rows / out.splits;
    const int64_t column = left + ThreadIndex() % width * kPacket<T>;
    const auto offsets = p.members[member];
    const T* x =
        static_cast<const T*>(p.x) + offsets[kX] + row % planes * p.groups + column % p.groups;
    const T* y = static_cast<const T*>(p.y) + offsets[kY] + column;
    const int32_t* entries = p.table + offsets[kTable] + row / planes;

    Widened<T> sums = {};
    const int64_t end = column < out.columns ? (split + 1) * p.y_rows / out.splits : 0;
    for (int64_t at = split * p.y_rows / out.splits + ThreadIndex() / width; at < end;
         at += depth) {
      const int32_t entry = entries[at * p.taps];
      if (!p.IsRow(entry)) continue;
      sums.AddProduct(Widened<T>::Load(x + entry * p.x_channels),
                      Widened<T>::Load(y + at * p.y_channels));
    }
    JAX_OPS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const Packet<A> total = ColumnSum(sums.part[part], width);
      if (ThreadIndex() < width && column < out.columns) {
        out.Write(p, member, split, row, column + part * kPacket<A>, total);
      }
    }
  }
}

template <typename T>
void LaunchGather(const Problem& p, bool transposed, Stream& stream) {
  const int64_t rows = transposed ? p.x_rows : p.y_rows;
  const int64_t columns = transposed ? p.x_channels : p.y_channels;
  const int64_t packets = p.members.size() * rows * columns / kPacket<T>;
  if (packets == 0) return;
  const ReversedTable reversed = transposed && !p.symmetric ? Reverse(p, stream) : ReversedTable{};
  const auto out =
      MakeOutput<Wide<T>>(p, transposed ? p.x : p.y, p.dtype, rows, columns, 1, stream);
  Launch<GatherNarrow<T>>(stream, GridFor(packets), p, out, reversed, transposed);
}

template <typename T>
void LaunchSum(const Problem& p, Stream& stream) {
  const int64_t packets = p.y_channels / kPacket<T>, rows = p.taps * p.x_channels / p.groups;
  const int width = PowerOfTwo(packets, kWarp);
  const int64_t across = CeilDiv(packets, width), tiles = p.members.size() * rows * across;
  const int64_t splits = Greatest(Least(FullGrid() / tiles, p.y_rows / 256), 1);
  const auto out =
      MakeOutput<Wide<T>>(p, p.weight, p.weight_dtype, rows, p.y_channels, splits, stream);
  Launch<SumNarrow<T>>(stream, {tiles * splits, kThreads, kThreads * sizeof(Packet<T>)}, p, out,
                       width, across, tiles * splits);
  FinishSplits(p, out, stream);
}

template <Pass kPass>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass, Form::kNarrow);
  for (const auto& [data, size] :
       {std::pair(p.x, p.x_size), std::pair(p.weight, p.weight_size), std::pair(p.y, p.y_size)}) {
    Require(!size || IsAligned(data), "buffers must be aligned to 16 bytes");
  }
  WithFloatType(p.dtype, [&]<typename T>() {
    if (kPass != Pass::kWeightGradient) {
      LaunchGather<T>(p, kPass == Pass::kTransposed, stream);
    } else if (p.weight_size > 0) {
      LaunchSum<T>(p, stream);
    }
  });
}

const Registration<Stream> forward("narrow_conv_forward", Run<Pass::kForward>);
const Registration<Stream> transposed("narrow_conv_transposed", Run<Pass::kTransposed>);
const Registration<Stream> gradient("narrow_conv_weight_gradient", Run<Pass::kWeightGradient>);

}  // namespace
}  // namespace jax_ops::sparse_conv
