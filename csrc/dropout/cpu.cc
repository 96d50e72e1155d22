// Dropout on the CPU. The same kernel serves the backward pass.
#include <algorithm>

#include "common/cpu/streaming.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "dropout/cpu_stream.h"
#include "dropout/problem.h"

namespace jax_ops::dropout {
namespace {

// Calls apply(offsets, start, count, draws) for stretches that cover every run.
template <typename Apply>
void ForStretches(const Problem& problem, Workers& workers, Apply apply) {
  const int64_t length = problem.run_length, size = problem.runs.size() * length;
  if (size == 0) return;
  const uint64_t first_index = problem.FirstIndex();
  const auto process = [&](int64_t begin, int64_t end, int) {
    for (int64_t run = begin / length; run * length < end; ++run) {
      const auto offsets = problem.runs[run];
      Stream stream(problem.key + offsets[kKey]);
      const int64_t stop = std::min(length, end - run * length);
      for (int64_t start = std::max<int64_t>(begin - run * length, 0); start < stop;) {
        const int count = std::min<int64_t>(Stream::kStretch, stop - start);
        apply(offsets, start, count, stream.Draw(first_index + offsets[kIndex] + start, count));
        start += count;
      }
    }
  };
  workers.ForRanges(size, 0.5 + 40.0 / length, process, Stream::kStretch);
}

void Apply(Call& call, Workers& workers) {
  const Problem problem = Parse(call, false);
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    const bool stream = OutgrowsCache(problem.runs.size() * problem.run_length * sizeof(T));
    const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
      const A rate = static_cast<const A*>(problem.rate)[offsets[kRate]];
      const Effect<A> effect = EffectOf(rate, problem.upscale);
      const T* x = static_cast<const T*>(problem.x) + offsets[kX] + start;
      const Output<T> y(static_cast<T*>(problem.out) + offsets[kOut] + start, stream);
      ForVectors<A>(count, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        const auto dropped = LoadDraws<A>(draws + at) < IntLike<A>(effect.threshold);
        const Vec<A> scaled = LoadInOrder(x + at, lanes) * effect.factor;
        y.Put(at, dropped ? Vec<A>{} : scaled, lanes);
      });
    };
    ForStretches(problem, workers, apply);
  });
}

void Mask(Call& call, Workers& workers) {
  const Problem problem = Parse(call, true);
  const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
    const int32_t threshold = Threshold(static_cast<const float*>(problem.rate)[offsets[kRate]]);
    bool* keep = static_cast<bool*>(problem.out) + offsets[kOut] + start;
    for (int at = 0; at < count; ++at) keep[at] = draws[at] >= threshold;  // Vectorises as it is.
  };
  ForStretches(problem, workers, apply);
}

const Registration<Workers> apply("dropout", Apply);
const Registration<Workers> mask("dropout_mask", Mask);

}  // namespace
}  // namespace jax_ops::dropout
