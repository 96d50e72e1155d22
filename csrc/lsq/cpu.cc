// LSQ on the CPU. The backward pass writes dx and the sums of fixed pieces, which are then added
// in order, in float64.
#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "common/cpu/streaming.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "lsq/cpu_blocks.h"
#include "lsq/cpu_stretch.h"

namespace jax_ops::lsq {
namespace {

template <typename T, Convention kConvention, bool kBackward>
class Pass {
 public:
  Pass(const Problem& problem, Workers& workers)
      : problem_(problem), workers_(workers), totals_(problem.sums_size) {}

  void Run() {
    const Problem& p = problem_;
    const int64_t size = p.members.size() * p.outer * p.channels * p.inner;
    // Stretches that ended within vectors would mix both kinds of store in one cache line.
    const int64_t stretch = p.HasLongRuns() ? p.inner : p.channels * p.inner;
    const bool suits =
        stretch % kLanes<A> == 0 || stretch == size || (!p.HasLongRuns() && stretch < kNarrowest);
    stream_ = suits && OutgrowsCache(size * sizeof(T));
    p.HasLongRuns() ? ByRuns() : ByColumns();
    if constexpr (kBackward) WriteTotals();
  }

 private:
  using A = Wide<T>;
  using V = Vec<A>;

  static constexpr int64_t kNarrowest = 256;  // Narrower rows are joined.

  using Elements = Stretch<T, kConvention, kBackward>;

  Elements StretchAt(const Offsets<kBuffers>& member, int64_t element) const {
    return {problem_, member, element, stream_};
  }

  int64_t Place(Buffer buffer, const Offsets<kBuffers>& member, int64_t channel) const {
    return member[buffer] + channel * problem_.channel_stride[buffer];
  }
  A Scale(const Offsets<kBuffers>& member, int64_t channel) const {
    return static_cast<const A*>(problem_.scale)[Place(kScale, member, channel)];
  }
  A ZeroPoint(const Offsets<kBuffers>& member, int64_t channel) const {
    return static_cast<const A*>(problem_.zero_point)[Place(kZeroPoint, member, channel)];
  }
  void AddToTotals(int64_t place, double scale_sum, double zero_point_sum) {
    totals_[place] += scale_sum;
    totals_[place + 1] += zero_point_sum;
  }

  // Only this problem's own, since another may have written the sums between them.
  void WriteTotals() const {
    for (int64_t index = 0; index < problem_.members.size(); ++index) {
      const auto member = problem_.members[index];
      for (int64_t channel = 0; channel < problem_.channels; ++channel) {
        const int64_t place = Place(kSums, member, channel);
        std::copy_n(&totals_[place], 2, static_cast<A*>(problem_.sums) + place);
      }
    }
  }

  // Vectorises along `inner`, where the parameters stay the same.
  void ByRuns() {
    constexpr int64_t kPiece = 2048;  // Short enough to sum in float32.
    struct Partial {
      int64_t place;
      A scale_sum, zero_point_sum;
    };
    const Problem& p = problem_;
    const int64_t pieces_in_run = CeilDiv(p.inner, kPiece), runs_in_member = p.outer * p.channels;
    const int64_t pieces = p.members.size() * runs_in_member * pieces_in_run;
    Scratch<Partial> partials(kBackward ? pieces : 0);
    const double cost = 15 + kElementCost * p.inner / pieces_in_run;
    workers_.ForRanges(pieces, cost, [&](int64_t begin, int64_t end, int) {
      // Counted up from here, since dividing would take longer than a short run.
      int64_t index = begin / pieces_in_run / runs_in_member;
      int64_t run = begin / pieces_in_run % runs_in_member, channel = run % p.channels;
      int64_t start = begin % pieces_in_run * kPiece;
      auto member = p.members[index];
      for (int64_t piece = begin; piece < end; ++piece, start += kPiece) {
        if (start >= p.inner) {
          start = 0;
          if (++channel == p.channels) channel = 0;
          if (++run == runs_in_member) run = 0, member = p.members[++index];
        }
        const Elements stretch = StretchAt(member, run * p.inner + start);
        const V scale = Splat(Scale(member, channel));
        const V zero_point = Splat(ZeroPoint(member, channel));
        V scale_sum = {}, zero_point_sum = {};
        ForVectors<A>(std::min(kPiece, p.inner - start),
                      [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
                        stretch.Step(at, lanes, scale, zero_point, scale_sum, zero_point_sum);
                      });
        if constexpr (kBackward) {
          partials[piece] = {Place(kSums, member, channel), Sum(scale_sum), Sum(zero_point_sum)};
        }
      }
    });
    for (int64_t piece = 0; kBackward && piece < pieces; ++piece) {
      AddToTotals(partials[piece].place, partials[piece].scale_sum, partials[piece].zero_point_sum);
    }
  }

  // Calls visit(place among pairs of vectors, channel) for `count` columns from `first` on.
  void ForChannelsOfColumns(int64_t first, int64_t count, auto&& visit) const {
    const int64_t inner = problem_.inner, channels = problem_.channels;
    int64_t within = first % inner, channel = first / inner % channels;
    for (int64_t index = 0; index < count; ++index) {
      visit(2 * index - index % kLanes<A>, channel);
      if (++within < inner) continue;
      within = 0;
      if (++channel == channels) channel = 0;
    }
  }

  // Vectorises across channels: a member is a matrix whose columns each have their own parameters.
  void ByColumns() {
    constexpr int64_t kTileRows = 64, kTileColumns = 4096;
    const Problem& p = problem_;
    // Narrow rows are joined into wider ones that are a whole number of vectors.
    const int64_t period = p.channels * p.inner, size = p.outer * period;
    const int64_t joined = RoundUp(kNarrowest, std::lcm<int64_t>(period, kLanes<A>));
    const int64_t width = period < kNarrowest ? std::min(size, joined) : period;
    // A strip is some columns of a member, and is cut into `down` tiles.
    const int64_t down = CeilDiv(size, width * kTileRows), across = CeilDiv(width, kTileColumns);
    const int64_t strips = p.members.size() * across;
    const int64_t pitch = RoundUp(CeilDiv(width, across), kLanes<A>);
    // Tables and sums are pairs of vectors, one after the other.
    Scratch<A> partials(kBackward ? strips * down * 2 * pitch : 0);
    WorkerScratch<A> tables(workers_);
    std::vector<int64_t> tabled_strip(workers_.count(), -1);

    const auto process = [&](int64_t tile, int worker) {
      const int64_t strip = tile / down, left = strip % across * pitch;
      const auto member = p.members[strip / across];
      A* const table = tables.Reserve(worker, 2 * pitch);
      if (std::exchange(tabled_strip[worker], strip) != strip) {
        ForChannelsOfColumns(left, pitch, [&](int64_t at, int64_t channel) {
          table[at] = Scale(member, channel);
          table[at + kLanes<A>] = ZeroPoint(member, channel);
        });
      }
      A* const sums = kBackward ? &partials[tile * 2 * pitch] : nullptr;
      if constexpr (kBackward) std::fill_n(sums, 2 * pitch, A(0));
      int64_t start = tile % down * kTileRows * width + left;
      const int64_t columns = std::min(pitch, width - left);
      const int64_t end = std::min(size, start + kTileRows * width);
      // A wide table and its sums overflow the first-level cache, so rows share each visit.
      for (; columns >= 1024 && start + 3 * width + columns <= end; start += 4 * width) {
        AddRows<4>(StretchAt(member, start), width, columns, table, sums);
      }
      for (; start < end; start += width) {
        AddRows<1>(StretchAt(member, start), width, std::min(columns, size - start), table, sums);
      }
    };
    const double cost = kElementCost * size / (down * across) + pitch;
    workers_.ForRanges(strips * down, cost, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t tile = begin; tile < end; ++tile) process(tile, worker);
    });

    std::vector<double> sums;
    for (int64_t strip = 0; kBackward && strip < strips; ++strip) {
      sums.assign(2 * pitch, 0);
      for (int64_t tile = strip * down; tile < (strip + 1) * down; ++tile) {
        for (int64_t at = 0; at < 2 * pitch; ++at) sums[at] += partials[tile * 2 * pitch + at];
      }
      const auto member = p.members[strip / across];
      const int64_t left = strip % across * pitch;
      ForChannelsOfColumns(left, std::min(pitch, width - left), [&](int64_t at, int64_t channel) {
        AddToTotals(Place(kSums, member, channel), sums[at], sums[at + kLanes<A>]);
      });
    }
  }

  template <int kRows>
  static void AddRows(const Elements rows, int64_t width, int64_t columns, const A* table,
                      A* sums) {
    ForVectors<A>(columns, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
      const int64_t first = 2 * at, second = first + kLanes<A>;
      V scale_sum = kBackward ? Load(sums + first) : V{};
      V zero_point_sum = kBackward ? Load(sums + second) : V{};
      const V scale = Load(table + first), zero_point = Load(table + second);
#pragma GCC unroll 1
      for (int row = 0; row < kRows; ++row) {
        rows.Step(at + row * width, lanes, scale, zero_point, scale_sum, zero_point_sum);
      }
      if constexpr (kBackward) {
        Store(sums + first, scale_sum);
        Store(sums + second, zero_point_sum);
      }
    });
  }

  const Problem& problem_;
  Workers& workers_;
  std::vector<double> totals_;
  bool stream_ = false;
};

template <bool kBackward>
void Solve(const Problem& p, Workers& workers) {
  Specialise(p, [&]<typename T, Convention kConvention>() {
    if (p.has_spare_sums) std::fill_n(static_cast<Wide<T>*>(p.sums), p.sums_size, 0);
    if (p.members.size() * p.outer * p.channels * p.inner == 0) return;
    if (BlockPass<T, kConvention, kBackward>(p, workers).TryRun()) return;
    Pass<T, kConvention, kBackward>(p, workers).Run();
  });
}

template <Parser kParse, bool kBackward>
void Run(Call& call, Workers& workers) {
  for (const Problem& problem : kParse(call, kBackward)) Solve<kBackward>(problem, workers);
}

const Registration<Workers> forward("lsq_forward", Run<Parse, false>);
const Registration<Workers> backward("lsq_backward", Run<Parse, true>);
const Registration<Workers> blocks_forward("lsq_blocks_forward", Run<ParseBlocks, false>);
const Registration<Workers> blocks_backward("lsq_blocks_backward", Run<ParseBlocks, true>);

}  // namespace
}  // namespace jax_ops::lsq
