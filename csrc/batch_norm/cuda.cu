// A masked batch norm on CUDA. A thread keeps one packet of channels and strides over a chunk of
// rows. For a sum, a team for each channel then adds up the chunks.
#include "common/cuda/sums.cuh"
// After the device's Fma, which it uses.
#include "batch_norm/problem.h"

namespace jax_ops::batch_norm {
namespace {

template <typename A>
struct Plan {
  int columns;  // A block is rows of so many packets, a power of two.
  int64_t across, chunk_rows, chunks;
  bool is_aligned;  // Whether all packets are whole, and a chunk's indices fit 32 bits.
  A* partials;      // (members, 2, channels, chunks)
};

// One thread's packet of channels in one chunk.
template <typename T, Pass kPass>
struct Column {
  using A = Wide<T>;
  static constexpr int kCount = kPacket<T>;

  const bool* mask;
  const T *x, *dy, *extra;
  T *out, *second_out;
  Window window;
  Channel<A> channels[kCount];
  Pair<Packet<A, kCount>> sums = {};

  template <bool kAligned>
  JAX_OPS_DEVICE auto Part(bool present) const {
    if constexpr (kAligned) {
      return Whole{present};
    } else {
      return present ? window : Window{0, 0};
    }
  }

  // Takes the row `first`, and each `step` rows from there, before `rows`.
  template <bool kAligned, typename Index>
  JAX_OPS_DEVICE void Walk(const Problem& p, int first, int step, int rows) {
    // The rows that a thread loads before it computes.
    constexpr int kInFlight = !kAligned ? 1 : kPass == Pass::kMoments ? 4 : 2;
    const Index width = p.channels;
    JAX_OPS_NO_UNROLL
    for (; first < rows; first += kInFlight * step) {
      Packet<T> xs[kInFlight], dys[kInFlight], extras[kInFlight];
      bool is_real[kInFlight];
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        // Padding is loaded too, so that no load has to wait for the mask.
        const int row = first + item * step;
        const bool exists = row < rows, has_extra = kPass != Pass::kMoments && p.has_extra;
        is_real[item] = exists && mask[row];
        xs[item] = LoadPacket(x + row * width, Part<kAligned>(exists));
        dys[item] = LoadPacket(dy + row * width, Part<kAligned>(exists && TakesDy(kPass)));
        extras[item] = LoadPacket(extra + row * width, Part<kAligned>(exists && has_extra));
      }
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const int row = first + item * step;
        const auto results = ComputeAll(xs[item], dys[item], extras[item], is_real[item], p.relu);
        if constexpr (IsSum(kPass)) {
          Add(sums.first, results.first);
          Add(sums.second, results.second);
        } else {
          StorePacket(out + row * width, NarrowAll<T>(results.first), Part<kAligned>(row < rows));
        }
        if constexpr (kPass == Pass::kBackward) {
          StorePacket(second_out + row * width, NarrowAll<T>(results.second),
                      Part<kAligned>(row < rows && p.has_residual));
        }
      }
    }
  }

  JAX_OPS_DEVICE Pair<Packet<A, kCount>> ComputeAll(const Packet<T>& xs, const Packet<T>& dys,
                                                    const Packet<T>& extras, bool is_real,
                                                    bool relu) const {
    Pair<Packet<A, kCount>> results;
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Pair<A> own =
          Compute<kPass>(channels[i], Widen(xs.at[i]), Widen(dys.at[i]), Widen(extras.at[i]), relu);
      results.first.at[i] = is_real ? own.first : 0;
      results.second.at[i] = is_real ? own.second : 0;
    }
    return results;
  }
};

template <typename T, Pass kPass>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    NormaliseRows(const __grid_constant__ Problem p, const __grid_constant__ Plan<Wide<T>> plan) {
  using A = Wide<T>;
  constexpr int kCount = kPacket<T>;
  const int64_t tasks = p.members.size() * plan.chunks * plan.across;
  for (int64_t task = BlockIndex(); task < tasks; task += GridSize()) {
    const int64_t chunk = task / plan.across % plan.chunks,
                  index = task / plan.across / plan.chunks;
    const auto member = p.members[index];
    const int lane = ThreadIndex() / plan.columns, lanes = kThreads / plan.columns;
    const int64_t left =
        (task % plan.across * plan.columns + ThreadIndex() % plan.columns) * kCount;
    const int64_t top = chunk * plan.chunk_rows, start = top * p.channels + left;
    const int rows = left < p.channels ? int(Least(plan.chunk_rows, p.rows - top)) : 0;

    Column<T, kPass> column;
    column.mask = p.At<bool>(kMask, member) + top;
    column.x = p.At<T>(kX, member) + start;
    column.dy = p.At<T>(kDy, member) + start;
    column.extra = p.At<T>(kExtra, member) + start;
    column.out = p.At<T>(kOut, member) + start;
    column.second_out = p.At<T>(kResidualGradient, member) + start;
    const Window window = column.window = WindowOf<kCount>(left, p.channels);
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto read = [&](const A* vector) { return window.Has(i) ? vector[left + i] : A(0); };
      column.channels[i] = p.ReadChannel<kPass, A>(member, read);
    }
    if (sizeof(T) < 8 && plan.is_aligned) {
      column.template Walk<true, int32_t>(p, lane, lanes, rows);
    } else {
      column.template Walk<false, int64_t>(p, lane, lanes, rows);
    }

    if constexpr (IsSum(kPass)) {
      const auto first = ColumnSum(column.sums.first, plan.columns);
      const auto second = ColumnSum(column.sums.second, plan.columns);
      A* const partials = plan.partials + (index * 2 * p.channels + left) * plan.chunks + chunk;
      JAX_OPS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (lane > 0 || !window.Has(i)) continue;
        partials[i * plan.chunks] = first.at[i];
        partials[(p.channels + i) * plan.chunks] = second.at[i];
      }
    }
  }
}

// A team adds up the chunks of one sum, in float64.
template <typename A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddPartials(const A* partials, int64_t chunks, int team, int64_t count, A* sums) {
  const int64_t teams = kThreads / team;
  for (int64_t first = BlockIndex() * teams; first < count; first += GridSize() * teams) {
    const int64_t sum = first + ThreadIndex() / team;
    double total = 0;
    for (int64_t chunk = ThreadIndex() % team; sum < count && chunk < chunks; chunk += team) {
      total += partials[sum * chunks + chunk];
    }
    total = TeamSum(total, team);
    if (sum < count && ThreadIndex() % team == 0) sums[sum] = total;
  }
}

template <typename T, Pass kPass>
void LaunchPass(const Problem& p, Stream& stream) {
  using A = Wide<T>;
  A* const sums = static_cast<A*>(p.data[kOut]);
  if (p.rows == 0) return Fill(stream, sums, 0, IsSum(kPass) ? p.out_size : 0);
  const int64_t packets = CeilDiv(p.channels, kPacket<T>), members = p.members.size();
  Plan<A> plan = {};
  // A width that divides the row leaves no thread idle, but should still cover 64 bytes.
  const int64_t dividing = packets & -packets;
  plan.columns = PowerOfTwo(dividing >= 4 ? dividing : packets, kThreads);
  plan.across = CeilDiv(packets, plan.columns);
  // Enough rows to repay a thread's constants, and few enough to sum in float32.
  const int lanes = kThreads / plan.columns;
  const int64_t fair_share = members * plan.across * p.rows / (lanes * FullGrid());
  plan.chunk_rows = lanes * std::clamp<int64_t>(fair_share, 8, 64);
  plan.chunks = CeilDiv(p.rows, plan.chunk_rows);
  plan.is_aligned = p.channels % kPacket<T> == 0 && p.channels < 1 << 16;
  for (Buffer buffer : {kX, kDy, kExtra, kOut, kResidualGradient}) {
    plan.is_aligned &= IsAligned(p.data[buffer]);
  }
  const int64_t blocks = members * plan.chunks * plan.across;
  if constexpr (IsSum(kPass)) {
    plan.partials = stream.Scratch<A>(p.out_size * plan.chunks);
    Launch<NormaliseRows<T, kPass>>(stream, {blocks, kThreads, kThreads * kPacket<T> * sizeof(A)},
                                    p, plan);
    const int team = PowerOfTwo(plan.chunks / 2, kThreads);
    Launch<AddPartials<A>>(stream, {CeilDiv(p.out_size * team, kThreads), kThreads, kTeamSumBytes},
                           plan.partials, plan.chunks, team, p.out_size, sums);
  } else {
    Launch<NormaliseRows<T, kPass>>(stream, {blocks}, p, plan);
  }
}

template <Pass kPass>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass);
  WithFloatType(p.dtype, [&]<typename T>() { LaunchPass<T, kPass>(p, stream); });
}

const Registration<Stream> moments("batch_norm_moments", Run<Pass::kMoments>);
const Registration<Stream> forward("batch_norm_forward", Run<Pass::kForward>);
const Registration<Stream> sums("batch_norm_gradient_sums", Run<Pass::kGradientSums>);
const Registration<Stream> backward("batch_norm_backward", Run<Pass::kBackward>);

}  // namespace
}  // namespace jax_ops::batch_norm
