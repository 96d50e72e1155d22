// A sum in a fixed order on the CPU. A task adds one run of rows in one strip of columns.
#include "common/cpu/scratch.h"
#include "common/cpu/streaming.h"
#include "common/registry.h"
#include "ordered_sum/problem.h"

namespace jax_ops::ordered_sum {
namespace {

constexpr int64_t kRunRows = 64, kStripColumns = 1024;

template <typename T>
void AddRuns(const T* x, Extents extents, Wide<T>* total, Workers& workers) {
  using A = Wide<T>;
  const int64_t rows = extents.rows, columns = extents.columns;
  const int64_t runs = std::max<int64_t>(CeilDiv(rows, kRunRows), 1);
  const int64_t strips = CeilDiv(columns, kStripColumns);
  const Scratch<A> partials(runs > 1 ? extents.members * runs * columns : 0);
  A* const out = runs > 1 ? partials.data() : total;

  const auto add = [&](int64_t task) {
    const int64_t run = task / strips, member = run / runs, top = run % runs * kRunRows;
    const int64_t left = task % strips * kStripColumns;
    const int64_t width = std::min(kStripColumns, columns - left);
    alignas(64) A sums[kStripColumns];
    std::fill_n(sums, RoundUp(width, kLanes<A>), A(0));
    for (int64_t row = top; row < std::min(rows, top + kRunRows); ++row) {
      const T* terms = x + (member * rows + row) * columns + left;
      ForVectors<A>(width, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        Store(sums + at, Load(sums + at) + LoadInOrder(terms + at, lanes));
      });
    }
    Convert(sums, out + run * columns + left, width);
  };
  const double cost = 20 + std::min(rows, kRunRows) * (2 + 0.15 * std::min(columns, kStripColumns));
  workers.ForRanges(extents.members * runs * strips, cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) add(task);
  });
  if (runs > 1) AddRuns<A>(out, {extents.members, runs, columns}, total, workers);
}

void Run(Call& call, Workers& workers) {
  const Problem p = Parse(call);
  WithFloatType(p.dtype, [&]<typename T>() {
    AddRuns(static_cast<const T*>(p.x), p.extents, static_cast<Wide<T>*>(p.total), workers);
  });
}

const Registration<Workers> sum("ordered_sum", Run);

}  // namespace
}  // namespace jax_ops::ordered_sum
