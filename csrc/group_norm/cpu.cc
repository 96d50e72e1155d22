// GroupNorm + SiLU on the CPU. Vectors run across all channels, whatever the groups, and a task is
// a chunk of one sample's positions. Narrow rows are joined into lines that fill whole vectors.
#include "group_norm/cpu.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <vector>

#include "common/cpu/scratch.h"
#include "common/cpu/streaming.h"
#include "common/registry.h"
#include "group_norm/cpu_band.h"
#include "group_norm/cpu_mask.h"
#include "group_norm/mathematics.h"

namespace jax_ops::group_norm {
namespace {

template <typename T>
class Normaliser {
 public:
  // For `samples` samples from `first` on. An `uncached` result is streamed to memory.
  Normaliser(const Problem& problem, int64_t first, int64_t samples, bool uncached,
             Workers& workers)
      : p_(problem),
        workers_(workers),
        first_(first),
        members_(samples),
        joined_(RowsToJoin(problem)),
        chunk_rows_(joined_ * std::clamp<int64_t>(65536 / (joined_ * problem.channels), 32, 256)),
        chunks_(CeilDiv(problem.positions, chunk_rows_)),
        pitch_(RoundUp(problem.channels, kLanes<A>)),
        uncached_(uncached),
        keeps_dz_(std::is_same_v<T, A> && !uncached_),
        draws_(workers.count()) {}

  void Run(Pass pass) {
    if (pass == Pass::kMeasure || pass == Pass::kForward) Measure();
    if (pass == Pass::kForward || pass == Pass::kRecompute) Apply();
    if (pass == Pass::kBackward) Differentiate();
  }

 private:
  using A = Wide<T>;

  void Measure() {
    partials_.Reserve(members_ * chunks_ * 3 * pitch_);
    Sweep<Work::kMoments>(0.15, [&](const auto& at, auto& sums) JAX_OPS_INLINE_LAMBDA {
      AddMoments(sums, at.Here(at.chunk.x), at.Shared(at.chunk.pivots));
    });
    ForSamples([&](int64_t sample, const Member& member, std::vector<Sums<double>>& totals) {
      const A* pivots = Partials(sample, 0) + 2 * pitch_;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const A* sums = Partials(sample, chunk);
        const double count = RowsOf(chunk);
        for (int64_t c = 0; c < p_.channels; ++c) {
          MergeMoments(totals[c], {sums[c], sums[pitch_ + c]}, count,
                       double{sums[2 * pitch_ + c]} - pivots[c]);
        }
      }
      for (int64_t c = 0; c < p_.channels; ++c) {
        totals[c] = CentreMoments(totals[c], p_.positions, pivots[c]);
      }
      for (int64_t group = 0; group < p_.groups; ++group) {
        FinishStatistics<A>(p_, member, totals.data(), WholeGroup(group));
      }
    });
  }

  void Apply() {
    Sweep<Work::kOutput>(0.4, [&](const auto& at, auto&) JAX_OPS_INLINE_LAMBDA {
      at.Write(at.Masked(at.Constants().Output(at.Here(at.chunk.x))));
    });
  }

  void Differentiate() {
    partials_.Reserve(members_ * chunks_ * 3 * pitch_);
    Sweep<Work::kGradientSums>(0.5, [&](const auto& at, auto& sums) JAX_OPS_INLINE_LAMBDA {
      const auto channel = at.Constants();
      const auto x = at.Here(at.chunk.x),
                 dz = channel.Cotangent(x, at.Masked(at.Here(at.chunk.dy)));
      channel.AddGradients(sums, x, dz);
      if (keeps_dz_) at.Write(dz);
    });
    corrections_.Reserve(members_ * 2 * p_.channels);
    ForSamples([&](int64_t sample, const Member& member, std::vector<Sums<double>>& totals) {
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const A* sums = Partials(sample, chunk);
        for (int64_t c = 0; c < p_.channels; ++c) {
          totals[c].first += sums[c];
          totals[c].second += sums[pitch_ + c];
        }
      }
      for (int64_t group = 0; group < p_.groups; ++group) {
        FinishGradients(p_, member, totals.data(), WholeGroup(group),
                        &corrections_[sample * 2 * p_.channels]);
      }
    });
    Sweep<Work::kInputGradient>(0.5, [&](const auto& at, auto&) JAX_OPS_INLINE_LAMBDA {
      const auto channel = at.Constants();
      const auto x = at.Here(at.chunk.x);
      const auto dz =
          keeps_dz_ ? at.Here(at.chunk.out) : channel.Cotangent(x, at.Masked(at.Here(at.chunk.dy)));
      const auto [first, second] = at.chunk.corrections;
      at.Write(channel.InputGradient(x, dz, {at.Shared(first), at.Shared(second)}));
    });
  }

  static constexpr int kBand = 4;
  static constexpr int64_t kWidestLine = 512;

  // The arrays of A are as long as a line.
  struct Chunk {
    const T *x, *dy;  // At its first row, as is `out`.
    T* out;
    bool stream;
    Channel<const A*> constants;
    const A* pivots;
    Sums<const A*> corrections;
    Mask<A> mask;
  };

  // kCount adjacent vectors in one line of a chunk.
  template <int kCount, typename Lanes>
  struct Place {
    using B = Band<A, kCount>;

    const Chunk& chunk;
    const Output<T>& line;
    int64_t row_start, channel;
    Lanes lanes;

    JAX_OPS_INLINE B Shared(const auto* row) const {
      return B::Of(
          [&](int v) JAX_OPS_INLINE_LAMBDA { return Load(row + channel + v * kLanes<A>, lanes); });
    }
    JAX_OPS_INLINE B Here(const T* from) const {
      return B::Of([&](int v) JAX_OPS_INLINE_LAMBDA {
        return LoadInOrder(from + row_start + channel + v * kLanes<A>, lanes);
      });
    }
    JAX_OPS_INLINE B Masked(const B& band) const {
      return chunk.mask.Apply(row_start + channel, band);
    }
    JAX_OPS_INLINE void Put(auto* row, const B& band) const {
      Unroll<kCount>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        Store(row + channel + v * kLanes<A>, band.vectors[v], lanes);
      });
    }
    JAX_OPS_INLINE void Write(const B& band) const {
      Unroll<kCount>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        line.Put(channel + v * kLanes<A>, band.vectors[v], lanes);
      });
    }

    JAX_OPS_INLINE Channel<B> Constants() const {
      const auto& [centre, gain, bias] = chunk.constants;
      return {Shared(centre), Shared(gain), Shared(bias)};
    }
  };

  static int64_t RowsToJoin(const Problem& p) {
    const int64_t width = std::min(std::lcm<int64_t>(p.channels, kBand * kLanes<A>), kWidestLine);
    return std::max<int64_t>(std::min(width / p.channels, p.positions / 8), 1);
  }
  int64_t RowsOf(int64_t chunk) const {
    return std::min(chunk_rows_, p_.positions - chunk * chunk_rows_);
  }
  A* Partials(int64_t sample, int64_t chunk) const {
    return &partials_[(sample * chunks_ + chunk) * 3 * pitch_];
  }
  Share<std::identity> WholeGroup(int64_t group) const {
    return {group * p_.group_width(), (group + 1) * p_.group_width(), 1, {}};
  }

  // Calls visit(place, sums) all over. `cost` is an element's, in nanoseconds.
  template <Work kWork>
  void Sweep(double cost, auto visit) {
    const int64_t tasks = members_ * chunks_;
    cost *= double(p_.positions) * p_.channels / chunks_;
    workers_.ForRanges(tasks, cost, [&](int64_t begin, int64_t end, int worker) {
      // The second sweep goes backwards, to start on what the first left in the cache.
      for (int64_t task = begin; task < end; ++task) {
        SweepChunk<kWork>(IsSum(kWork) ? task : tasks - 1 - task, draws_[worker], visit);
      }
    });
  }

  template <Work kWork>
  void SweepChunk(int64_t task, Scratch<uint16_t>& draws, const auto& visit) const {
    constexpr bool kSums = IsSum(kWork);
    const int64_t sample = task / chunks_, first = task % chunks_ * chunk_rows_;
    const int64_t channels = p_.channels, width = joined_ * channels, rows = RowsOf(task % chunks_);
    const Member member = p_.members[first_ + sample];
    A* partials = kSums ? Partials(sample, task % chunks_) : nullptr;
    alignas(64) A room[5][kWidestLine];
    int used = 0;
    const auto as_line = [&](auto* row) -> decltype(row) {
      if (joined_ == 1) return row;
      for (int64_t c = 0; c < width; ++c)
        room[used][c] = c < channels ? row[c] : room[used][c - channels];
      return room[used++];
    };
    Chunk chunk = {};
    chunk.x = p_.Row<T>(kX, member, first);
    chunk.dy = p_.Row<T>(kDy, member, first);
    chunk.out = p_.Row<T>(kOut, member, first);
    chunk.stream = uncached_ && width % kLanes<A> == 0;
    if constexpr (kWork == Work::kMoments) {
      ForVectors<A>(channels, [&](int64_t c, auto lanes) {
        const auto value = [&](int64_t row) { return Load(chunk.x + row * channels + c, lanes); };
        Store(partials + 2 * pitch_ + c, Pivot(rows, value));
      });
      chunk.pivots = as_line(partials + 2 * pitch_);
    } else {
      chunk.constants = ReadChannel<A>(p_, member, [&](const A* row) { return as_line(row); });
    }
    if constexpr (kWork == Work::kInputGradient) {
      const A* own = &corrections_[sample * 2 * channels];
      chunk.corrections = {as_line(own), as_line(own + channels)};
    }
    if (p_.drops && kWork != Work::kMoments && !(kWork == Work::kInputGradient && keeps_dz_)) {
      chunk.mask = Mask<A>(p_.Row<uint32_t>(kKey, member), *p_.Row<A>(kRate, member),
                           p_.MaskIndex(member[kIndex]) + first * channels, rows * channels, draws);
    }
    Sums<A*> line_sums;
    if constexpr (kSums) {
      std::fill_n(partials, 2 * pitch_, A(0));
      line_sums = {as_line(partials), as_line(partials + pitch_)};
    }
    SweepLines<kSums>(chunk, rows * channels, width, line_sums, visit);
    for (int64_t start = 0; kSums && joined_ > 1 && start < width; start += channels) {
      for (int64_t c = 0; c < channels; ++c) {
        partials[c] += line_sums.first[start + c];
        partials[pitch_ + c] += line_sums.second[start + c];
      }
    }
  }

  template <bool kSums>
  static void SweepLines(const Chunk chunk, int64_t size, int64_t width, Sums<A*> totals,
                         const auto& visit) {
    const auto step = [&](const auto at) JAX_OPS_INLINE_LAMBDA {
      Sums<typename decltype(at)::B> sums;
      if constexpr (kSums) sums = {at.Shared(totals.first), at.Shared(totals.second)};
      visit(at, sums);
      if constexpr (kSums) at.Put(totals.first, sums.first), at.Put(totals.second, sums.second);
    };
    for (int64_t start = 0; start < size; start += width) {
      const Output<T> line(chunk.out + start, chunk.stream);
      const int64_t length = std::min(width, size - start);
      const int64_t whole = length - length % (kBand * kLanes<A>);
      for (int64_t c = 0; c < whole; c += kBand * kLanes<A>) {
        step(Place<kBand, AllLanes>{chunk, line, start, c, {}});
      }
      ForVectors<A>(length - whole, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
        step(Place<1, decltype(lanes)>{chunk, line, start, whole + c, lanes});
      });
    }
  }

  // Calls finish(sample, member, totals) with a zero total for each channel.
  void ForSamples(auto finish) {
    workers_.ForRanges(members_, (chunks_ + 20) * p_.channels,
                       [&](int64_t begin, int64_t end, int) {
                         std::vector<Sums<double>> totals;
                         for (int64_t sample = begin; sample < end; ++sample) {
                           totals.assign(p_.channels, {});
                           finish(sample, p_.members[first_ + sample], totals);
                         }
                       });
  }

  const Problem& p_;
  Workers& workers_;
  const int64_t first_, members_, joined_, chunk_rows_, chunks_, pitch_;
  const bool uncached_;
  // dx can hold dz between the sweeps, which saves a sigmoid, unless that would round it or send it
  // to memory and back.
  const bool keeps_dz_;
  std::vector<Scratch<uint16_t>> draws_;  // For each worker.
  Scratch<A> partials_;     // (samples, chunks, 3, pitch): two sums, and the moments' pivot.
  Scratch<A> corrections_;  // (samples, 2, channels).
};

template <Pass kPass, bool kDrops>
void Run(Call& call, Workers& workers) {
  Normalise(Parse(call, kPass, kDrops), kPass, workers);
}

const Registration<Workers> forward("group_norm_forward", Run<Pass::kForward, false>);
const Registration<Workers> recompute("group_norm_recompute", Run<Pass::kRecompute, false>);
const Registration<Workers> backward("group_norm_backward", Run<Pass::kBackward, false>);
const Registration<Workers> dropping_forward("group_norm_dropout_forward",
                                             Run<Pass::kForward, true>);
const Registration<Workers> dropping_recompute("group_norm_dropout_recompute",
                                               Run<Pass::kRecompute, true>);
const Registration<Workers> dropping_backward("group_norm_dropout_backward",
                                              Run<Pass::kBackward, true>);

}  // namespace

void Normalise(const Problem& p, Pass pass, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() {
    if (p.members.size() * p.positions * p.channels == 0) {
      const auto [data, size] = p.SmallResult<Wide<T>>(pass);
      std::fill_n(data, size, 0);
      return;
    }
    const int64_t samples = p.members.size(), size = p.positions * p.channels;
    // The cache is better spent on the inputs, which are read twice, than on the result. But on the
    // way back the result holds dz, which saves a sigmoid.
    const bool uncached =
        OutgrowsCache((pass == Pass::kBackward ? 1 : 2) * samples * size * sizeof(T));
    if (samples < 4 * workers.count() || OutgrowsCache(workers.count() * size * sizeof(T))) {
      // As few samples at a time as give each worker a few megabytes, for the same reason.
      const int64_t together = CeilDiv(workers.count() * (int64_t{4} << 20), size * sizeof(T));
      for (int64_t first = 0; first < samples; first += together) {
        Normaliser<T>(p, first, std::min(together, samples - first), uncached, workers).Run(pass);
      }
      return;
    }
    // With enough samples, a worker takes whole ones, and its second sweep finds them cached.
    workers.ForRanges(samples, 0.7 * size + 20.0 * p.channels,
                      [&](int64_t begin, int64_t end, int) {
                        Workers alone(1, {});
                        Normaliser<T>(p, begin, end - begin, uncached, alone).Run(pass);
                      });
  });
}

}  // namespace jax_ops::group_norm
