// GroupNorm + SiLU on CUDA. A thread keeps one packet of channels and strides over a chunk of
// positions. A block for each group then merges the chunks.
#include "common/cuda/device.cuh"

namespace jax_ops::group_norm {

// The base-two exponential is the one that the hardware has.
JAX_OPS_DEVICE float OnePlusExpOfMinus(float z) { return 1 + exp2f(z * -1.44269504f); }
JAX_OPS_DEVICE double OnePlusExpOfMinus(double z) { return 1 + exp(-z); }

}  // namespace jax_ops::group_norm

#include "group_norm/mathematics.h"

namespace jax_ops::group_norm {
namespace {

constexpr int kInFlight = 2;  // Rows that a thread loads before it computes.

template <typename A>
struct Plan {
  int columns, lanes;  // A block is `lanes` rows of `columns` packets.
  int64_t across, chunk_rows, chunks;
  Sums<A>* partials;     // (samples, channels, chunks)
  Sums<double>* totals;  // (samples, channels)
  A* corrections;        // (samples, 2, channels)
};

// Adds the sums of a block's lanes, in order, and writes them as one chunk's.
template <typename A, int kCount>
JAX_OPS_DEVICE void WritePartials(const Problem& p, const Plan<A>& plan,
                                  const Sums<A> (&sums)[kCount], int64_t sample, int64_t chunk,
                                  int64_t left) {
  Sums<A>* shared = reinterpret_cast<Sums<A>*>(SharedMemory());
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index) shared[ThreadIndex() * kCount + index] = sums[index];
  SyncBlock();
  const int width = plan.columns * kCount;
  for (int c = ThreadIndex(); c < width && left + c < p.channels; c += kThreads) {
    Sums<A> total;
    for (int lane = 0; lane < plan.lanes; ++lane) {
      total.first += shared[lane * width + c].first;
      total.second += shared[lane * width + c].second;
    }
    StoreAligned(plan.partials + (sample * p.channels + left + c) * plan.chunks + chunk, total);
  }
  SyncBlock();
}

template <typename T, Work kWork>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Sweep(const __grid_constant__ Problem p, const __grid_constant__ Plan<Wide<T>> plan) {
  using A = Wide<T>;
  constexpr int kCount = kPacket<T>;
  constexpr bool kSums = IsSum(kWork);
  constexpr bool kBackward = kWork == Work::kGradientSums || kWork == Work::kInputGradient;
  const int64_t tasks = p.members.size() * plan.chunks * plan.across;
  for (int64_t turn = BlockIndex(); turn < tasks; turn += GridSize()) {
    // The second sweep goes backwards, to start on what the first left in the cache.
    const int64_t task = kSums ? turn : tasks - 1 - turn;
    const int64_t left = task % plan.across * plan.columns * kCount;
    const int64_t chunk = task / plan.across % plan.chunks,
                  sample = task / plan.across / plan.chunks;
    const Member member = p.members[sample];
    const int lane = ThreadIndex() / plan.columns;
    const int64_t c = left + ThreadIndex() % plan.columns * kCount, top = chunk * plan.chunk_rows;
    const int rows = lane < plan.lanes ? int(Least(plan.chunk_rows, p.positions - top)) : 0;
    const Window window = WindowOf<kCount>(c, p.channels);
    const T* x = p.Row<T>(kX, member, top) + c;
    const T* dy = p.Row<T>(kDy, member, top) + c;
    T* out = p.Row<T>(kOut, member, top) + c;

    Channel<A> channels[kCount];
    Sums<A> sums[kCount];  // Or, for the input's gradient, the corrections.
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto read = [&](const A* row) { return window.Has(i) ? row[c + i] : A(0); };
      if constexpr (kWork == Work::kMoments) {
        const auto value = [&](int64_t row) { return Widen(x[row * p.channels + i]); };
        channels[i].centre = window.Has(i) ? Pivot(rows, value) : 0;
      } else {
        channels[i] = ReadChannel<A>(p, member, read);
      }
      if constexpr (kWork == Work::kInputGradient) {
        const A* corrections = plan.corrections + sample * 2 * p.channels;
        sums[i] = {read(corrections), read(corrections + p.channels)};
      }
    }

    for (int first = lane; first < rows; first += kInFlight * plan.lanes) {
      Packet<T> xs[kInFlight], dys[kInFlight];
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const int row = first + item * plan.lanes;
        const Window part = row < rows ? window : Window{0, 0};
        xs[item] = LoadPacket(x + row * p.channels, part);
        if constexpr (kBackward) dys[item] = LoadPacket(dy + row * p.channels, part);
      }
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const int row = first + item * plan.lanes;
        if (row >= rows) break;
        JAX_OPS_UNROLL
        for (int i = 0; i < kCount; ++i) {
          const Channel<A>& channel = channels[i];
          const A value = Widen(xs[item].at[i]);
          const A dz = kBackward ? channel.Cotangent(value, Widen(dys[item].at[i])) : 0;
          if constexpr (kWork == Work::kMoments) {
            AddMoments(sums[i], value, channel.centre);
          } else if constexpr (kWork == Work::kGradientSums) {
            channel.AddGradients(sums[i], value, dz);
          } else {
            xs[item].at[i] = Narrow<T>(kBackward ? channel.InputGradient(value, dz, sums[i])
                                                 : channel.Output(value));
          }
        }
        if constexpr (!kSums) StorePacket(out + row * p.channels, xs[item], window);
      }
    }
    if constexpr (kSums) WritePartials(p, plan, sums, sample, chunk, left);
  }
}

struct AddOverBlock {
  JAX_OPS_DEVICE double operator()(double value) const { return TeamSum(value, kThreads); }
};

// A block takes a group: first a warp for each channel, and then a thread for each.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Merge(const __grid_constant__ Problem p, const __grid_constant__ Plan<Wide<T>> plan) {
  using A = Wide<T>;
  for (int64_t task = BlockIndex(); task < p.members.size() * p.groups; task += GridSize()) {
    const int64_t sample = task / p.groups, first = task % p.groups * p.group_width();
    const int64_t end = first + p.group_width();
    const Member member = p.members[sample];
    Sums<double>* totals = plan.totals + sample * p.channels;
    for (int64_t c = first + Warp(); c < end; c += kThreads / kWarp) {
      const auto rows = [&](int64_t top) { return Least(plan.chunk_rows, p.positions - top); };
      const auto pivot = [&](int64_t top) -> double {
        return Pivot(rows(top),
                     [&](int64_t row) { return Widen(p.Row<T>(kX, member, top + row)[c]); });
      };
      Sums<double> total;
      for (int64_t chunk = Lane(); chunk < plan.chunks; chunk += kWarp) {
        const int64_t top = chunk * plan.chunk_rows;
        const auto part =
            LoadAligned<Sums<A>>(plan.partials + (sample * p.channels + c) * plan.chunks + chunk);
        if constexpr (kBackward) {
          total.first += part.first;
          total.second += part.second;
        } else {
          MergeMoments(total, {part.first, part.second}, rows(top), pivot(top) - pivot(0));
        }
      }
      total = {TeamSum(total.first, kWarp), TeamSum(total.second, kWarp)};
      if (Lane() == 0) totals[c] = kBackward ? total : CentreMoments(total, p.positions, pivot(0));
    }
    SyncBlock();
    const Share<AddOverBlock> share = {first + ThreadIndex(), end, kThreads, {}};
    if constexpr (kBackward) {
      FinishGradients(p, member, totals, share, plan.corrections + sample * 2 * p.channels);
    } else {
      FinishStatistics<A>(p, member, totals, share);
    }
  }
}

template <typename T, Pass kPass>
void LaunchPass(const Problem& p, Stream& stream) {
  using A = Wide<T>;
  const int64_t samples = p.members.size(), packets = CeilDiv(p.channels, kPacket<T>);
  Plan<A> plan = {};
  plan.across = CeilDiv(packets, kThreads);
  plan.columns = CeilDiv(packets, plan.across);
  plan.lanes = kThreads / plan.columns;
  // Enough rows to repay a thread's constants, and few enough to sum in float32.
  const int64_t fair_share = samples * plan.across * p.positions / (plan.lanes * kFullGrid);
  plan.chunk_rows = Least(plan.lanes * std::clamp<int64_t>(fair_share, 8, 64), 1024);
  plan.chunks = CeilDiv(p.positions, plan.chunk_rows);
  const Grid writing = {samples * plan.chunks * plan.across};
  if constexpr (kPass != Pass::kRecompute) {
    constexpr bool kBackward = kPass == Pass::kBackward;
    plan.partials = stream.Scratch<Sums<A>>(samples * p.channels * plan.chunks);
    plan.totals = stream.Scratch<Sums<double>>(samples * p.channels);
    plan.corrections = stream.Scratch<A>(kBackward ? samples * 2 * p.channels : 0);
    Launch(stream, Sweep < T, kBackward ? Work::kGradientSums : Work::kMoments >,
           {writing.blocks, kThreads, kThreads * kPacket<T> * sizeof(Sums<A>)}, p, plan);
    Launch(stream, Merge<T, kBackward>, {samples * p.groups, kThreads, kTeamSumBytes}, p, plan);
  }
  Launch(stream, Sweep < T, kPass == Pass::kBackward ? Work::kInputGradient : Work::kOutput >,
         writing, p, plan);
}

template <Pass kPass>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass);
  WithFloatType(p.dtype, [&]<typename T>() {
    if (p.members.size() * p.positions * p.channels > 0) return LaunchPass<T, kPass>(p, stream);
    const auto [data, size] = p.SmallResult<Wide<T>>(kPass);
    Fill(stream, data, 0, size);
  });
}

const Registration<Stream> forward("group_norm_forward", Run<Pass::kForward>);
const Registration<Stream> recompute("group_norm_recompute", Run<Pass::kRecompute>);
const Registration<Stream> backward("group_norm_backward", Run<Pass::kBackward>);

}  // namespace
}  // namespace jax_ops::group_norm
