// LSQ where few elements share a step, as in blocks. One task sees them all, so it writes their
// sums itself: partial sums would take as long as the elements do.
#pragma once

#include "common/cpu/scratch.h"
#include "common/cpu/transpose.h"
#include "common/cpu/workers.h"
#include "lsq/cpu_stretch.h"

namespace jax_ops::lsq {

// Lane i of the result is the sum of rows[i]. It is a transposition that adds as it goes.
template <int kCount, int kSpan = kCount / 2, typename V>
JAX_OPS_INLINE V SumEach(V (&rows)[kCount]) {
  Unroll<kSpan>([&](auto row) JAX_OPS_INLINE_LAMBDA {
    const V a = rows[row], b = rows[row + kSpan];
    rows[row] = Shuffle<SwappedBlocks<kCount, kSpan, false>>(a, b) +
                Shuffle<SwappedBlocks<kCount, kSpan, true>>(a, b);
  });
  if constexpr (kSpan > 1) return SumEach<kCount, kSpan / 2>(rows);
  return rows[0];
}

// The lanes of two vectors in turn, from kFirst on.
template <int kCount, int kFirst>
struct Alternating {
  constexpr int operator()(int lane) const { return kFirst + lane / 2 + lane % 2 * kCount; }
};

template <typename T, Convention kConvention, bool kBackward>
class BlockPass {
 public:
  BlockPass(const Problem& problem, Workers& workers) : p_(problem), workers_(workers) {}

  // Returns false, and does nothing, if the problem has another form.
  bool TryRun() const {
    const bool has_own_sums = p_.sharing == 1 && (!kBackward || p_.channel_stride[kSums] == 2);
    if (!has_own_sums || p_.channels == 1) return false;
    const bool are_dense = p_.channel_stride[kScale] == 1 && p_.channel_stride[kZeroPoint] <= 1;
    if (p_.outer == 1 && 1 < p_.inner && p_.inner <= kLongestRun) {
      if constexpr (!kBackward) {
        if (are_dense && p_.inner < kTinyRun && p_.inner != kLanes<A>) return ByTinyRuns(), true;
      }
      return ByShortRuns(), true;
    }
    const bool has_few_rows = p_.outer <= (p_.members.size() > 1 ? kMostRows : kMostRows / 4);
    if (p_.inner == 1 && are_dense && has_few_rows && p_.channels >= kLanes<A>) {
      return ByFewRows(), true;
    }
    return false;
  }

 private:
  using A = Wide<T>;
  using V = Vec<A>;
  using Elements = Stretch<T, kConvention, kBackward>;

  // Sums of so few terms are accurate in float32.
  static constexpr int64_t kLongestRun = 512, kMostRows = 256;
  static constexpr int kTinyRun = 2 * kLanes<A>;

  // What belongs to a member's channels, from `first` on.
  struct Channels {
    const A *scale, *zero_point;
    A* sums;
    bool has_one_zero_point;

    JAX_OPS_INLINE V ZeroPoints(int64_t first, auto lanes) const {
      return has_one_zero_point ? Splat(*zero_point) : Load(zero_point + first, lanes);
    }
  };

  Channels ChannelsAt(const Offsets<kBuffers>& member, int64_t first) const {
    const auto place = [&](Buffer buffer) {
      return member[buffer] + first * p_.channel_stride[buffer];
    };
    return {static_cast<const A*>(p_.scale) + place(kScale),
            static_cast<const A*>(p_.zero_point) + place(kZeroPoint),
            kBackward ? static_cast<A*>(p_.sums) + place(kSums) : nullptr,
            p_.channel_stride[kZeroPoint] == 0};
  }

  // Calls body(elements, channels, count, worker) for strips of at most `width` channels.
  void ForStrips(int64_t width, int64_t stretch, auto&& body) const {
    const int64_t across = CeilDiv(p_.channels, width), each = p_.outer * p_.inner;
    const bool stream = stretch % kLanes<A> == 0 && p_.member_unit % kLanes<A> == 0 &&
                        OutgrowsCache(p_.members.size() * p_.channels * each * sizeof(T));
    const double cost = 20 + (2 + kElementCost * each) * p_.channels / across;
    workers_.ForRanges(
        p_.members.size() * across, cost, [&](int64_t begin, int64_t end, int worker) {
          for (int64_t strip = begin; strip < end; ++strip) {
            const auto member = p_.members[strip / across];
            const int64_t first = strip % across * width;
            body(Elements(p_, member, first * p_.inner, stream), ChannelsAt(member, first),
                 std::min(width, p_.channels - first), worker);
          }
        });
  }

  // Each channel is one run.
  void ByShortRuns() const {
    const int64_t length = p_.inner, whole = length / kLanes<A> * kLanes<A>;
    const int64_t scale_stride = p_.channel_stride[kScale];
    const int64_t zero_point_stride = p_.channel_stride[kZeroPoint];
    const int rest = length - whole;
    constexpr int kGroup = kLanes<A> / 2;  // The runs whose pairs of sums fill a vector.
    const int64_t width = RoundUp(16384 / length, kGroup);
    ForStrips(width, length, [=](const Elements runs, const Channels own, int64_t count, int) {
      const auto is_in_run = FirstLanes<A>(rest);
      V sums[kLanes<A>] = {};
      for (int64_t first = 0; first < count; first += kGroup) {
        const int group = std::min<int64_t>(kGroup, count - first);
#pragma GCC unroll 1
        for (int index = 0; index < group; ++index) {
          const int64_t run = first + index, start = run * length, tail = start + whole;
          const V scale = Splat(own.scale[run * scale_stride]);
          const V zero_point = Splat(own.zero_point[run * zero_point_stride]);
          V scale_sum = {}, zero_point_sum = {};
          for (int64_t at = start; at < tail; at += kLanes<A>) {
            runs.Step(at, AllLanes(), scale, zero_point, scale_sum, zero_point_sum);
          }
          if (rest && tail + kLanes<A> <= count * length) {
            // A whole vector is faster than a part of one. The next runs overwrite its spare lanes.
            const Terms<V> terms = runs.Write(tail, AllLanes(), scale, zero_point);
            scale_sum += is_in_run ? terms.scale_term : V{};
            zero_point_sum += is_in_run ? terms.zero_point_term : V{};
          } else if (rest) {
            runs.Step(tail, rest, scale, zero_point, scale_sum, zero_point_sum);
          }
          if constexpr (kBackward)
            sums[2 * index] = scale_sum, sums[2 * index + 1] = zero_point_sum;
        }
        if constexpr (kBackward) {
          A* const to = own.sums + 2 * first;
          const V totals = SumEach(sums);
          group == kGroup ? Store(to, totals) : Store(to, totals, 2 * group);
        }
      }
    });
  }

  // Runs that would leave much of a vector empty. So many runs as there are lanes fill whole
  // vectors, over which their parameters are spread. It is for the forward pass, which has no sums
  // to gather by run.
  void ByTinyRuns() const {
    const int length = p_.inner;
    Vec<IntLike<A>> run_of_lane[kTinyRun] = {};
    for (int at = 0; at < length * kLanes<A>; ++at) {
      run_of_lane[at / kLanes<A>][at % kLanes<A>] = at / length;
    }
    constexpr int64_t kWidth = 2048;
    ForStrips(kWidth, kWidth * length,
              [&](const Elements runs, const Channels own, int64_t count, int) {
                ForVectors<A>(count, [&](int64_t first, auto group) JAX_OPS_INLINE_LAMBDA {
                  const V scales = Load(own.scale + first, group);
                  const V zero_points = own.ZeroPoints(first, group);
                  const int64_t size = std::min<int64_t>(kLanes<A>, count - first) * length;
                  ForVectors<A>(size, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
                    const auto sources = run_of_lane[uint64_t(at) / kLanes<A>];
                    runs.Write(first * length + at, lanes, Permute(scales, sources),
                               Permute(zero_points, sources));
                  });
                });
              });
  }

  // Each channel is one column of a low matrix.
  void ByFewRows() const {
    const int64_t rows = p_.outer, pitch = p_.channels;
    const int64_t width = RoundUp(CeilDiv(pitch, CeilDiv(pitch, 4096)), kLanes<A>);
    WorkerScratch<A> tables(workers_);
    ForStrips(
        width, pitch, [&](const Elements matrix, const Channels own, int64_t count, int worker) {
          A* const table = kBackward ? tables.Reserve(worker, 2 * width) : nullptr;
          // The parameters and sums overflow the first-level cache, so rows share each visit.
          for (int64_t top = 0; top < rows; top += 4) {
            const int64_t first = top * pitch, last = std::min(top + 4, rows) * pitch;
            ForVectors<A>(count, [=](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
              const V scale = Load(own.scale + at, lanes), zero_point = own.ZeroPoints(at, lanes);
              V scale_sum = kBackward && top ? Load(table + 2 * at) : V{};
              V zero_point_sum = kBackward && top ? Load(table + 2 * at + kLanes<A>) : V{};
#pragma GCC unroll 1
              for (int64_t row = first; row < last; row += pitch) {
                matrix.Step(row + at, lanes, scale, zero_point, scale_sum, zero_point_sum);
              }
              if constexpr (kBackward) {
                Store(table + 2 * at, scale_sum);
                Store(table + 2 * at + kLanes<A>, zero_point_sum);
              }
            });
          }
          if constexpr (kBackward) WritePairs(table, own.sums, count);
        });
  }

  // The table has a vector of one sum, and then a vector of the other.
  static void WritePairs(A* table, A* pairs, int64_t count) {
    for (int64_t at = 0; at < 2 * count; at += 2 * kLanes<A>) {
      const V a = Load(table + at), b = Load(table + at + kLanes<A>);
      Store(table + at, Shuffle<Alternating<kLanes<A>, 0>>(a, b));
      Store(table + at + kLanes<A>, Shuffle<Alternating<kLanes<A>, kLanes<A> / 2>>(a, b));
    }
    std::copy_n(table, 2 * count, pairs);
  }

  const Problem& p_;
  Workers& workers_;
};

}  // namespace jax_ops::lsq
