// LSQ on CUDA. The backward pass writes dx and partial sums, and a second kernel adds those.
#include <numeric>

#include "common/cuda/sums.cuh"
#include "lsq/cuda_item.cuh"

namespace jax_ops::lsq {
namespace {

// Partial sums, as (members, outer, channels, inner).
template <typename A>
struct Partials {
  Sums<A>* data;
  int64_t outer, inner;
};

struct RunPlan {
  int64_t packets_in_run, splits;
  int team;
};

// A team of threads takes one split of the runs of one channel.
template <typename T, typename Path, bool kBackward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    ByRuns(const __grid_constant__ Problem p, RunPlan plan, Sums<Wide<T>>* partials) {
  using A = Wide<T>;
  using Index = typename Path::Index;
  const int64_t tasks = p.members.size() * p.channels * plan.splits, teams = kThreads / plan.team;
  const Index outer = p.outer, inner = p.inner, period = p.channels * p.inner;
  for (int64_t first = BlockIndex() * teams; first < tasks; first += GridSize() * teams) {
    const int64_t task = first + ThreadIndex() / plan.team;
    Sums<A> sums[1];
    if (task < tasks) {
      const int64_t group = task / plan.splits;
      const Index channel = group % p.channels, split = task - group * plan.splits;
      const Member member = p.members[group / p.channels];
      const Arrays<T> arrays(p, member);
      const Parameters<A> parameters[] = {ParametersOf<A>(p, member, channel)};
      CursorOf<Index> cursor(split * plan.team + ThreadIndex() % plan.team, plan.splits * plan.team,
                             plan.packets_in_run);
      while (cursor.row < outer) {
        Item<T, Path, kBackward> items[Item<T, Path, kBackward>::kInFlight];
        JAX_OPS_UNROLL
        for (auto& item : items) {
          const Index run = cursor.row * period + channel * inner;
          if constexpr (Path::kIsAligned) {
            item.Load(arrays, run + cursor.column * kPacket<T>, {cursor.row < outer});
          } else {
            // Packets keep to the buffer's alignment, so a run's first may start before it.
            const Index start = cursor.column * kPacket<T> - (member[kOut] + run) % kPacket<T>;
            const Index size = cursor.row < outer ? inner : start;
            item.Load(arrays, run + start, WindowOf<kPacket<T>>(start, size));
          }
          cursor.Advance();
        }
        JAX_OPS_UNROLL
        for (const auto& item : items) item.Finish(p, arrays, parameters, sums);
      }
    }
    if constexpr (kBackward) {
      const Sums<A> total = {TeamSum(sums[0].scale, plan.team),
                             TeamSum(sums[0].zero_point, plan.team)};
      if (task < tasks && ThreadIndex() % plan.team == 0) partials[task] = total;
    }
  }
}

// A thread strides through a member by a whole number of rows, so its parameters stay the same.
template <typename T, typename Path, bool kBackward>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    ByColumns(const __grid_constant__ Problem p, typename Path::Index stride,
              Sums<Wide<T>>* partials) {
  using A = Wide<T>;
  using Index = typename Path::Index;
  const Index inner = p.inner, channels = p.channels, size = p.outer * p.channels * p.inner;
  const int64_t threads = stride / kPacket<T>;
  for (int64_t task = GridThread(); task < p.members.size() * threads; task += GridThreads()) {
    const Member member = p.members[task / threads];
    const Arrays<T> arrays(p, member);
    Index start = task % threads * kPacket<T>;
    Parameters<A> parameters[kPacket<T>];
    Index within = start % inner, channel = start / inner % channels;
    JAX_OPS_UNROLL
    for (auto& own : parameters) {
      own = ParametersOf<A>(p, member, channel);
      if (++within < inner) continue;
      within = 0;
      if (++channel == channels) channel = 0;
    }
    Sums<A> sums[kPacket<T>];
    while (start < size) {
      Item<T, Path, kBackward> items[Item<T, Path, kBackward>::kInFlight];
      JAX_OPS_UNROLL
      for (auto& item : items) {
        item.Load(arrays, start, PartOf<Path::kIsAligned, kPacket<T>>(start, size));
        start += stride;
      }
      JAX_OPS_UNROLL
      for (const auto& item : items) item.Finish(p, arrays, parameters, sums);
    }
    if constexpr (kBackward) {
      JAX_OPS_UNROLL
      for (int index = 0; index < kPacket<T>; ++index) {
        StoreAligned(partials + task * kPacket<T> + index, sums[index]);
      }
    }
  }
}

template <typename A>
JAX_OPS_DEVICE void WriteSums(const Problem& p, int64_t member, int64_t channel,
                              Sums<double> sums) {
  A* out = static_cast<A*>(p.sums) + p.members[member][kSums] + channel * p.channel_stride[kSums];
  out[0] = A(sums.scale);
  out[1] = A(sums.zero_point);
}

// A team adds the partial sums of one channel, in float64.
template <typename A>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    AddPartials(const __grid_constant__ Problem p, Partials<A> partials, int team) {
  const int64_t tasks = p.members.size() * p.channels, teams = kThreads / team;
  for (int64_t first = BlockIndex() * teams; first < tasks; first += GridSize() * teams) {
    const int64_t task = first + ThreadIndex() / team;
    const int64_t member = task / p.channels, channel = task % p.channels;
    Sums<double> sums;
    for (Cursor cursor(ThreadIndex() % team, team, partials.inner);
         task < tasks && cursor.row < partials.outer; cursor.Advance()) {
      const int64_t run = (member * partials.outer + cursor.row) * p.channels + channel;
      const auto part = LoadAligned<Sums<A>>(partials.data + run * partials.inner + cursor.column);
      sums.scale += part.scale;
      sums.zero_point += part.zero_point;
    }
    sums = {TeamSum(sums.scale, team), TeamSum(sums.zero_point, team)};
    if (task < tasks && ThreadIndex() % team == 0) WriteSums<A>(p, member, channel, sums);
  }
}

// The backward pass of a stored program whose sums have slots for elements. Its scratch was sized
// for fewer sums, so this takes none: a block does all the work of one slot.
template <typename T, Convention kConvention>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    BySlots(const __grid_constant__ Problem p) {
  using A = Wide<T>;
  const Quantiser<kConvention, A> quantiser{A(p.low), A(p.high), false};
  const int64_t slots = p.members.size() / p.sharing * p.channels;
  for (int64_t slot = BlockIndex(); slot < slots; slot += GridSize()) {
    const int64_t first = slot / p.channels * p.sharing, channel = slot % p.channels;
    Sums<double> sums;
    for (Cursor at(ThreadIndex(), kThreads, p.inner); at.row < p.sharing * p.outer; at.Advance()) {
      const Member member = p.members[first + at.row / p.outer];
      const Parameters<A> own = ParametersOf<A>(p, member, channel);
      const int64_t element = (at.row % p.outer * p.channels + channel) * p.inner + at.column;
      const A x = Widen(static_cast<const T*>(p.x)[member[kX] + element]);
      const A dy = Widen(static_cast<const T*>(p.dy)[member[kDy] + element]);
      const Terms<A> terms = quantiser(x, own.scale, own.zero_point, dy);
      static_cast<T*>(p.out)[member[kOut] + element] = Narrow<T>(terms.dx);
      sums.scale += terms.scale_term;
      sums.zero_point += terms.zero_point_term;
    }
    sums = {TeamSum(sums.scale, kThreads), TeamSum(sums.zero_point, kThreads)};
    if (ThreadIndex() == 0) WriteSums<A>(p, first, channel, sums);
  }
}

// Calls body.template operator()<Path>(). The kernel's packets start at multiples of `unit`, and
// its threads step by `stride` elements. Both paths add in the same order.
template <typename T, Convention kConvention, typename Body>
void WithPath(const Problem& p, int64_t unit, int64_t stride, Body&& body) {
  if constexpr (!std::is_same_v<T, double>) {
    // Threads look a few strides beyond the end.
    const bool fits = p.outer * p.channels * p.inner + 8 * stride <= UINT32_MAX;
    if (fits && std::gcd(unit, p.member_unit) % kPacket<T> == 0 && IsAligned(p.x) &&
        IsAligned(p.dy) && IsAligned(p.out)) {
      return body.template operator()<Aligned<kConvention>>();
    }
  }
  body.template operator()<General>();
}

template <typename T, Convention kConvention, bool kBackward>
Partials<Wide<T>> LaunchByRuns(const Problem& p, Stream& stream) {
  const int64_t groups = p.members.size() * p.channels;
  // Runs that start within a packet may straddle one more.
  const bool straddles = std::gcd(p.inner, p.member_unit) % kPacket<T> != 0;
  const int64_t packets_in_run = CeilDiv(p.inner, kPacket<T>) + straddles;
  const int64_t packets = p.outer * packets_in_run;
  // The packets that repay a thread's set-up. In the backward pass, this fixes the sums' order.
  constexpr int kLeastPackets = kBackward ? 4 : 8;
  const int team = PowerOfTwo(packets / kLeastPackets, kThreads);
  const int64_t splits = std::min(CeilDiv(2 * FullGrid() * kThreads, groups * team),
                                  CeilDiv(packets, team * kLeastPackets));
  auto* partials = stream.Scratch<Sums<Wide<T>>>(kBackward ? groups * splits : 0);
  WithPath<T, kConvention>(p, p.inner, splits * team * kPacket<T>, [&]<typename Path>() {
    Launch<ByRuns<T, Path, kBackward>>(
        stream, {CeilDiv(groups * splits * team, kThreads), kThreads, kTeamSumBytes}, p,
        RunPlan{packets_in_run, splits, team}, partials);
  });
  return {partials, 1, splits};
}

template <typename T, Convention kConvention, bool kBackward>
Partials<Wide<T>> LaunchByColumns(const Problem& p, Stream& stream) {
  const int64_t period = p.channels * p.inner, members = p.members.size();
  const int64_t width = std::lcm<int64_t>(period, kPacket<T>);
  // A thread's sums are as large as a packet or four, so it should see many packets.
  const int64_t rows = std::min(CeilDiv(FullGrid() * kThreads * kPacket<T>, members * width),
                                CeilDiv(p.outer * period, width * (kBackward ? 16 : 8)));
  const int64_t stride = rows * width;
  auto* partials = stream.Scratch<Sums<Wide<T>>>(kBackward ? members * stride : 0);
  WithPath<T, kConvention>(p, p.outer * period, stride, [&]<typename Path>() {
    Launch<ByColumns<T, Path, kBackward>>(stream, GridFor(members * stride / kPacket<T>), p, stride,
                                          partials);
  });
  return {partials, stride / period, p.inner};
}

template <bool kBackward>
void Solve(const Problem& p, Stream& stream) {
  Specialise(p, [&]<typename T, Convention kConvention>() {
    using A = Wide<T>;
    const int64_t groups = p.members.size() * p.channels;
    if (p.has_spare_sums) Fill(stream, static_cast<A*>(p.sums), 0, p.sums_size);
    if (groups * p.outer * p.inner == 0) return;
    if (p.has_element_slots) {
      return Launch<BySlots<T, kConvention>>(stream, {groups / p.sharing, kThreads, kTeamSumBytes},
                                             p);
    }
    const Partials<A> partials = p.HasLongRuns()
                                     ? LaunchByRuns<T, kConvention, kBackward>(p, stream)
                                     : LaunchByColumns<T, kConvention, kBackward>(p, stream);
    if constexpr (kBackward) {
      const int team = PowerOfTwo(partials.outer * partials.inner / 8, kThreads);
      Launch<AddPartials<A>>(stream, {CeilDiv(groups * team, kThreads), kThreads, kTeamSumBytes}, p,
                             partials, team);
    }
  });
}

template <Parser kParse, bool kBackward>
void Run(Call& call, Stream& stream) {
  for (const Problem& problem : kParse(call, kBackward)) Solve<kBackward>(problem, stream);
}

const Registration<Stream> forward("lsq_forward", Run<Parse, false>);
const Registration<Stream> backward("lsq_backward", Run<Parse, true>);
const Registration<Stream> blocks_forward("lsq_blocks_forward", Run<ParseBlocks, false>);
const Registration<Stream> blocks_backward("lsq_blocks_backward", Run<ParseBlocks, true>);

}  // namespace
}  // namespace jax_ops::lsq
