// Depthwise convolution, vectorised over channels.
#include "conv/cpu_epilogue.h"
#include "conv/cpu_forms.h"
#include "conv/cpu_kernel_sums.h"
#include "conv/cpu_phases.h"

namespace jax_ops::conv {
namespace {

// For each band of vectors among the channels, calls put(channel, sum) with the sum over `count`
// terms of left(term)[channel] * right(term)[channel]. The vectors of a band hide each other's
// latency.
JAX_OPS_INLINE void SumProducts(int64_t channels, int64_t count, auto left, auto right, auto put) {
  const auto band = [&]<int kVectors>(int64_t first, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Vec<float> sums[kVectors] = {};
    for (int64_t term = 0; term < count; ++term) {
      const auto* a = left(term) + first;
      const auto* b = right(term) + first;
      Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        const int at = v * kLanes<float>;
        sums[v] = Fma(Load(a + at, lanes), Load(b + at, lanes), sums[v]);
      });
    }
    Unroll<kVectors>([&](auto v)
                         JAX_OPS_INLINE_LAMBDA { put(first + v * kLanes<float>, sums[v]); });
  };
  constexpr int kBand = 4, kWidth = kBand * kLanes<float>;
  const int64_t whole = channels - channels % kWidth;
  for (int64_t c = 0; c < whole; c += kWidth) band.template operator()<kBand>(c, AllLanes());
  ForVectors<float>(channels - whole, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
    band.template operator()<1>(whole + c, lanes);
  });
}

struct Term {
  int64_t source;  // In elements from the result's corner.
  const float* weights;
};

template <typename T>
void ConvolveRow(const Problem& p, bool transposed, const Phase& phase, const Member& member,
                 int64_t row, std::vector<Term>& terms, float* sums) {
  const Image source = p.Source(transposed), out = p.Result(transposed);
  const T* image = p.At<T>(source.buffer, member);
  const float* kernel = p.At<float>(kKernel, member);
  const Epilogue<T> epilogue(p, member);
  const int64_t channels = p.x_channels, top = row * phase.down.source_step;
  const int64_t y = phase.down.first + row * phase.down.result_step;
  bool was_inside = false;
  for (int64_t column = 0; column < phase.across.count; ++column) {
    const int64_t left = column * phase.across.source_step;
    const bool is_inside = phase.across.IsInside(left, source.width);
    if (!is_inside || !was_inside) {
      terms.clear();
      for (const Reach::Tap down : phase.down.taps) {
        if (uint64_t(top + down.offset) >= uint64_t(source.height)) continue;
        for (const Reach::Tap across : phase.across.taps) {
          if (uint64_t(left + across.offset) >= uint64_t(source.width)) continue;
          terms.push_back({((top + down.offset) * source.width + across.offset) * channels,
                           kernel + (down.number * p.across.taps + across.number) * channels});
        }
      }
    }
    was_inside = is_inside;
    const Term* own = terms.data();
    SumProducts(
        channels, terms.size(),
        [=](int64_t term)
            JAX_OPS_INLINE_LAMBDA { return image + (left * channels + own[term].source); },
        [=](int64_t term) JAX_OPS_INLINE_LAMBDA { return own[term].weights; },
        [=](int64_t c, Vec<float> sum) JAX_OPS_INLINE_LAMBDA { Store(sums + c, sum); });
    const int64_t x = phase.across.first + column * phase.across.result_step;
    epilogue.Write((y * out.width + x) * channels, 0, sums, channels);
  }
}

// `sums` has a row of `pitch` for each tap.
template <typename T>
void AddRow(const Problem& p, const Member& member, int64_t row, float* sums, int64_t pitch) {
  const int64_t channels = p.x_channels, step = p.across.stride * channels;
  for (int64_t down = 0; down < p.down.taps; ++down) {
    const int64_t top = p.down.InputOf(row, down);
    for (int64_t across = 0; across < p.across.taps && p.down.Has(top); ++across) {
      const int64_t first = p.across.FirstOutputFrom(0, across);
      const int64_t count = p.across.FirstOutputFrom(p.across.inputs, across) - first;
      if (count == 0) continue;
      const T* x = p.At<T>(kX, member) +
                   (top * p.across.inputs + p.across.InputOf(first, across)) * channels;
      const T* y = p.At<T>(kY, member) + (row * p.across.outputs + first) * channels;
      float* total = sums + (down * p.across.taps + across) * pitch;
      SumProducts(
          channels, count, [=](int64_t term) JAX_OPS_INLINE_LAMBDA { return x + term * step; },
          [=](int64_t term) JAX_OPS_INLINE_LAMBDA { return y + term * channels; },
          [=](int64_t c, Vec<float> sum)
              JAX_OPS_INLINE_LAMBDA { Store(total + c, Load(total + c) + sum); });
    }
  }
}

double RowCost(const Problem& p) { return p.across.outputs * (10 + 0.06 * p.kernel_size()); }

}  // namespace

void ConvolveDepthwise(const Problem& p, bool transposed, Workers& workers) {
  const std::vector<Phase> phases = PhasesOf(p, transposed);
  const int64_t rows = phases[0].down.count;
  WorkerScratch<float> rooms(workers);
  workers.ForRanges(
      p.members.size() * rows, RowCost(p),
      [&](int64_t begin, int64_t end, int worker) {
        float* sums = rooms.Reserve(worker, RoundUp(p.x_channels, kLanes<float>));
        std::vector<Term> terms;
        for (int64_t index = begin; index < end; ++index) {
          for (const Phase& phase : phases) {
            if (index % rows >= phase.down.count) continue;
            WithImageType(p, [&]<typename T>() {
              ConvolveRow<T>(p, transposed, phase, p.members[index / rows], index % rows, terms,
                             sums);
            });
          }
        }
      },
      /*grain=*/8);
}

void SumDepthwiseGradient(Problem p, Workers& workers) {
  const int64_t sharing = p.members.GroupBySharing(kKernelGradient);
  const int64_t rows = sharing * p.down.outputs, pitch = RoundUp(p.x_channels, kLanes<float>);
  const KernelSums shares(p, sharing, rows / 4);
  WorkerScratch<float> rooms(workers);
  const double cost = shares.runs() * rows * RowCost(p);
  workers.ForEach(shares.runs() * shares.shares(), cost, [&](int64_t task, int worker) {
    const int64_t run = task / shares.shares(), share = task % shares.shares();
    float* sums = rooms.Reserve(worker, p.taps() * pitch);
    std::fill_n(sums, p.taps() * pitch, 0);
    const int64_t end = rows * (share + 1) / shares.shares();
    for (int64_t row = rows * share / shares.shares(); row < end; ++row) {
      const Member member = p.members[run * sharing + row / p.down.outputs];
      WithImageType(p,
                    [&]<typename T>() { AddRow<T>(p, member, row % p.down.outputs, sums, pitch); });
    }
    for (int64_t tap = 0; tap < p.taps(); ++tap) {
      Convert(sums + tap * pitch, shares.Of(run, share) + tap * p.x_channels, p.x_channels);
    }
  });
  shares.AddShares(workers);
}

}  // namespace jax_ops::conv
