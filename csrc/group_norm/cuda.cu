// GroupNorm + SiLU on CUDA. A thread keeps one packet of channels and strides over a chunk of
// positions. A team for each channel then adds up the chunks, and one for each group finishes.
#include "common/cuda/sums.cuh"
#include "dropout/cuda_stream.cuh"

namespace jax_ops::group_norm {

// A rounded division or exponential would take more instructions than all the rest of a sweep.
JAX_OPS_DEVICE float Quotient(float a, float b) { return a * FastReciprocal(b); }
JAX_OPS_DEVICE float OnePlusExpOfMinus(float z) { return 1 + FastExp2(z * -1.44269504f); }
JAX_OPS_DEVICE double Quotient(double a, double b) { return a / b; }
JAX_OPS_DEVICE double OnePlusExpOfMinus(double z) { return 1 + exp(-z); }

}  // namespace jax_ops::group_norm

#include "group_norm/mathematics.h"

namespace jax_ops::group_norm {
namespace {

template <typename A>
struct Plan {
  int columns, lanes;  // A block is `lanes` rows of `columns` packets.
  int64_t across, chunk_rows, chunks;
  bool is_aligned;       // Whether all packets are whole, and a chunk's indices fit 32 bits.
  Sums<A>* partials;     // (samples, channels, chunks)
  Sums<double>* totals;  // (samples, channels)
  A* corrections;        // (samples, 2, channels)
};

// In shared memory, the sums of a packet's channels lie this far apart, to spread over the banks.
template <typename A, int kCount>
constexpr int kPartialsPitch = kThreads + 128 / sizeof(Sums<A>) / kCount;

// Adds the sums of a block's lanes, in order, and writes them as one chunk's.
template <typename A, int kCount>
JAX_OPS_DEVICE void WritePartials(const Problem& p, const Plan<A>& plan,
                                  const Sums<A> (&sums)[kCount], int64_t sample, int64_t chunk,
                                  int64_t left) {
  constexpr int kPitch = kPartialsPitch<A, kCount>;
  Sums<A>* shared = reinterpret_cast<Sums<A>*>(SharedMemory());
  JAX_OPS_UNROLL
  for (int index = 0; index < kCount; ++index)
    StoreShared(shared + index * kPitch + ThreadIndex(), sums[index]);
  SyncBlock();
  for (int c = ThreadIndex(); c < plan.columns * kCount && left + c < p.channels; c += kThreads) {
    Sums<A> total;
    for (int lane = 0; lane < plan.lanes; ++lane) {
      const Sums<A> part =
          LoadShared(shared + c % kCount * kPitch + lane * plan.columns + c / kCount);
      total.first += part.first;
      total.second += part.second;
    }
    StoreAligned(plan.partials + (sample * p.channels + left + c) * plan.chunks + chunk, total);
  }
  SyncBlock();
}

// Dropout after the SiLU, for one thread's column.
template <typename A>
struct Mask {
  uint32_t key[4];
  uint64_t first_index;
  dropout::Effect<A> effect;

  // An aligned packet lies within one counter's draws. Any other may span two.
  template <bool kAligned, int kCount>
  JAX_OPS_DEVICE void Apply(uint64_t at, Packet<A, kCount>& values) const {
    using dropout::kDrawsPerCounter;
    const uint64_t index = first_index + at;
    const int skipped = kAligned && kCount == kDrawsPerCounter ? 0 : index % kDrawsPerCounter;
    uint32_t kept = 0;
    JAX_OPS_NO_UNROLL
    for (int drawn = 0; drawn < (kAligned ? 1 : skipped + kCount); drawn += kDrawsPerCounter) {
      const dropout::Draws draws = dropout::Draw(key, (index + drawn) / kDrawsPerCounter);
      JAX_OPS_UNROLL
      for (int i = 0; i < kDrawsPerCounter; ++i) {
        kept |= uint32_t(draws[i] >= effect.threshold) << (drawn + i);
      }
    }
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      values.at[i] = kept >> skipped >> i & 1 ? values.at[i] * effect.factor : 0;
    }
  }
};

// One thread's packet of channels in one chunk.
template <typename T, Work kWork, bool kDrops>
struct Column {
  using A = Wide<T>;
  static constexpr int kCount = kPacket<T>;
  static constexpr bool kBackward = kWork == Work::kGradientSums || kWork == Work::kInputGradient;

  const T *x, *dy;
  T* out;
  Window window;
  Channel<A> channels[kCount];
  Sums<A> sums[kCount];  // Or, for the input's gradient, the corrections.
  Mask<A> mask;

  // Takes the packets at `first`, and at each `step` from there, before `end`.
  template <bool kAligned, typename Index>
  JAX_OPS_DEVICE void Walk(Index first, Index step, Index end) {
    // The rows that a thread loads before it computes.
    constexpr int kInFlight = !kAligned ? 1 : (kBackward ? 2 : 4) / (kDrops ? 2 : 1);
    const auto part_at = [&](Index at) {
      if constexpr (kAligned) {
        return Whole{at < end};
      } else {
        return window;
      }
    };
    JAX_OPS_NO_UNROLL
    for (; first < end; first += kInFlight * step) {
      Packet<T> xs[kInFlight], dys[kInFlight];
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const Index at = first + item * step;
        xs[item] = LoadPacket(x + at, part_at(at));
        if constexpr (kBackward) dys[item] = LoadPacket(dy + at, part_at(at));
      }
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight; ++item) {
        const Index at = first + item * step;
        if (at >= end) break;
        const auto results = Compute<kAligned>(xs[item], dys[item], at);
        if constexpr (!IsSum(kWork)) StorePacket(out + at, NarrowAll<T>(results), part_at(at));
      }
    }
  }

  template <bool kAligned>
  JAX_OPS_DEVICE Packet<A, kCount> Compute(const Packet<T>& xs, const Packet<T>& dys, uint64_t at) {
    Packet<A, kCount> values = WidenAll(xs), cotangents;
    if constexpr (kBackward) cotangents = WidenAll(dys);
    if constexpr (kBackward && kDrops) mask.template Apply<kAligned>(at, cotangents);
    JAX_OPS_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Channel<A>& channel = channels[i];
      A& value = values.at[i];
      const A dz = kBackward ? channel.Cotangent(value, cotangents.at[i]) : 0;
      if constexpr (kWork == Work::kMoments) {
        AddMoments(sums[i], value, channel.centre);
      } else if constexpr (kWork == Work::kGradientSums) {
        channel.AddGradients(sums[i], value, dz);
      } else {
        value = kBackward ? channel.InputGradient(value, dz, sums[i]) : channel.Output(value);
      }
    }
    if constexpr (!kBackward && kDrops) mask.template Apply<kAligned>(at, values);
    return values;
  }
};

template <typename T, Work kWork, bool kDrops>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Sweep(const __grid_constant__ Problem p, const __grid_constant__ Plan<Wide<T>> plan) {
  using A = Wide<T>;
  constexpr int kCount = kPacket<T>;
  constexpr bool kSums = IsSum(kWork);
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
    const int rows =
        lane < plan.lanes && c < p.channels ? int(Least(plan.chunk_rows, p.positions - top)) : 0;
    Column<T, kWork, kDrops> column;
    column.x = p.Row<T>(kX, member, top) + c;
    column.dy = p.Row<T>(kDy, member, top) + c;
    column.out = p.Row<T>(kOut, member, top) + c;
    const Window window = column.window = WindowOf<kCount>(c, p.channels);
    if constexpr (kDrops) {
      JAX_OPS_UNROLL
      for (int word = 0; word < 4; ++word)
        column.mask.key[word] = p.Row<uint32_t>(kKey, member)[word];
      column.mask.first_index = p.MaskIndex(member[kIndex]) + top * p.channels + c;
      column.mask.effect = dropout::EffectOf(*p.Row<A>(kRate, member), /*upscale=*/true);
    }

    if constexpr (kWork == Work::kMoments) {
      Packet<A, kCount> pivots;
      JAX_OPS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto value = [&](int64_t row) { return Widen(column.x[row * p.channels + i]); };
        pivots.at[i] = column.channels[i].centre = window.Has(i) ? Pivot(rows, value) : 0;
      }
      // A pivot is a value of x, so the chunk's first row of the result can hold it for AddChunks.
      if (lane == 0) StorePacket(column.out, NarrowAll<T>(pivots), window);
    } else {
      const A* corrections = plan.corrections + sample * 2 * p.channels;
      JAX_OPS_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto read = [&](const A* row) { return window.Has(i) ? row[c + i] : A(0); };
        column.channels[i] = ReadChannel<A>(p, member, read);
        if constexpr (kWork == Work::kInputGradient) {
          column.sums[i] = {read(corrections), read(corrections + p.channels)};
        }
      }
    }

    const int64_t first = lane * p.channels, step = plan.lanes * p.channels,
                  end = rows * p.channels;
    if (sizeof(T) < 8 && plan.is_aligned) {
      column.template Walk<true, uint32_t>(first, step, end);
    } else {
      column.template Walk<false, int64_t>(first, step, end);
    }
    if constexpr (kSums) WritePartials(p, plan, column.sums, sample, chunk, left);
  }
}

// A team adds up the chunks of one channel, in float64.
template <typename T, bool kBackward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddChunks(const __grid_constant__ Problem p, const __grid_constant__ Plan<Wide<T>> plan,
              int team) {
  const int64_t tasks = p.members.size() * p.channels, teams = kThreads / team;
  for (int64_t first = BlockIndex() * teams; first < tasks; first += GridSize() * teams) {
    const int64_t wanted = first + ThreadIndex() / team, task = Least(wanted, tasks - 1);
    const T* pivots = p.Row<T>(kOut, p.members[task / p.channels]) + task % p.channels;
    const double pivot = kBackward ? 0 : Widen(pivots[0]);
    Sums<double> total;
    for (int64_t chunk = ThreadIndex() % team; chunk < plan.chunks; chunk += team) {
      const auto part = LoadAligned<Sums<Wide<T>>>(plan.partials + task * plan.chunks + chunk);
      if constexpr (kBackward) {
        total.first += part.first;
        total.second += part.second;
      } else {
        const int64_t top = chunk * plan.chunk_rows;
        MergeMoments(total, {part.first, part.second}, Least(plan.chunk_rows, p.positions - top),
                     Widen(pivots[top * p.channels]) - pivot);
      }
    }
    total = {TeamSum(total.first, team), TeamSum(total.second, team)};
    if (wanted < tasks && ThreadIndex() % team == 0) {
      plan.totals[task] = kBackward ? total : CentreMoments(total, p.positions, pivot);
    }
  }
}

struct AddOverTeam {
  int team;
  JAX_OPS_DEVICE double operator()(double value) const { return TeamSum(value, team); }
};

// A team takes the channels of one group.
template <typename A, bool kBackward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    FinishGroups(const __grid_constant__ Problem p, const __grid_constant__ Plan<A> plan,
                 int team) {
  const int64_t tasks = p.members.size() * p.groups, teams = kThreads / team;
  for (int64_t first = BlockIndex() * teams; first < tasks; first += GridSize() * teams) {
    const int64_t wanted = first + ThreadIndex() / team, task = Least(wanted, tasks - 1);
    const int64_t sample = task / p.groups, left = task % p.groups * p.group_width();
    // A spare team has no channels, but takes part in the block's sums.
    const int64_t end = wanted < tasks ? left + p.group_width() : left;
    const Share<AddOverTeam> share = {left + ThreadIndex() % team, end, team, {team}};
    const Sums<double>* totals = plan.totals + sample * p.channels;
    if constexpr (kBackward) {
      FinishGradients(p, p.members[sample], totals, share,
                      plan.corrections + sample * 2 * p.channels);
    } else {
      FinishStatistics<A>(p, p.members[sample], totals, share);
    }
  }
}

// Gives each task a team of about `threads`.
template <auto kKernel, typename A>
void LaunchInTeams(const Problem& p, const Plan<A>& plan, int64_t tasks, int64_t threads,
                   Stream& stream) {
  const int team = PowerOfTwo(threads, kThreads);
  Launch<kKernel>(stream, {CeilDiv(tasks * team, kThreads), kThreads, kTeamSumBytes}, p, plan,
                  team);
}

template <typename T, Pass kPass, bool kDrops>
void LaunchPass(const Problem& p, Stream& stream) {
  using A = Wide<T>;
  const int64_t samples = p.members.size(), packets = CeilDiv(p.channels, kPacket<T>);
  Plan<A> plan = {};
  plan.across = CeilDiv(packets, kThreads);
  plan.columns = CeilDiv(packets, plan.across);
  plan.lanes = kThreads / plan.columns;
  // Enough rows to repay a thread's constants, and few enough to sum in float32.
  const int64_t fair_share = samples * plan.across * p.positions / (plan.lanes * FullGrid());
  plan.chunk_rows = Least(plan.lanes * std::clamp<int64_t>(fair_share, 8, 64), 1024);
  plan.chunks = CeilDiv(p.positions, plan.chunk_rows);
  plan.is_aligned = p.channels % kPacket<T> == 0 && p.channels < 1 << 20 && IsAligned(p.data[kX]) &&
                    IsAligned(p.data[kDy]) && IsAligned(p.data[kOut]);
  const Grid writing = {samples * plan.chunks * plan.across};
  if constexpr (kPass != Pass::kRecompute) {
    constexpr bool kBackward = kPass == Pass::kBackward;
    plan.partials = stream.Scratch<Sums<A>>(samples * p.channels * plan.chunks);
    plan.totals = stream.Scratch<Sums<double>>(samples * p.channels);
    plan.corrections = stream.Scratch<A>(kBackward ? samples * 2 * p.channels : 0);
    constexpr Work kSumming = kBackward ? Work::kGradientSums : Work::kMoments;
    constexpr bool kDropsInSums = kDrops && kBackward;
    constexpr int kSharedBytes = kPartialsPitch<A, kPacket<T>> * kPacket<T> * sizeof(Sums<A>);
    Launch<Sweep<T, kSumming, kDropsInSums>>(stream, {writing.blocks, kThreads, kSharedBytes}, p,
                                             plan);
    LaunchInTeams<AddChunks<T, kBackward>>(p, plan, samples * p.channels, plan.chunks / 2, stream);
    LaunchInTeams<FinishGroups<A, kBackward>>(p, plan, samples * p.groups, p.group_width(), stream);
  }
  constexpr Work kWriting = kPass == Pass::kBackward ? Work::kInputGradient : Work::kOutput;
  Launch<Sweep<T, kWriting, kDrops>>(stream, writing, p, plan);
}

template <Pass kPass, bool kDrops>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kPass, kDrops);
  WithFloatType(p.dtype, [&]<typename T>() {
    if (p.members.size() * p.positions * p.channels > 0)
      return LaunchPass<T, kPass, kDrops>(p, stream);
    const auto [data, size] = p.SmallResult<Wide<T>>(kPass);
    Fill(stream, data, 0, size);
  });
}

const Registration<Stream> forward("group_norm_forward", Run<Pass::kForward, false>);
const Registration<Stream> recompute("group_norm_recompute", Run<Pass::kRecompute, false>);
const Registration<Stream> backward("group_norm_backward", Run<Pass::kBackward, false>);
const Registration<Stream> dropping_forward("group_norm_dropout_forward",
                                            Run<Pass::kForward, true>);
const Registration<Stream> dropping_recompute("group_norm_dropout_recompute",
                                              Run<Pass::kRecompute, true>);
const Registration<Stream> dropping_backward("group_norm_dropout_backward",
                                             Run<Pass::kBackward, true>);

}  // namespace
}  // namespace jax_ops::group_norm
