// Max pooling of images on the CPU, vectorised over channels. A member is one sample: (height,
// width, channels). The gradient finds each window's winner again, so nothing more has to be saved.
#include <cmath>
#include <vector>

#include "common/batch.h"
#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "common/registry.h"
#include "common/window.h"

namespace jax_ops::window_max {
namespace {

enum Buffer { kX, kY, kOut, kBuffers };  // kY is dy on the way back, and kOut is y or dx.

struct Problem {
  DType dtype;
  WindowSide down, across;
  int64_t channels;
  void* data[kBuffers];
  Batch<kBuffers> members;

  template <typename T>
  T* At(Buffer buffer, int64_t member) const {
    return static_cast<T*>(data[buffer]) + members[member][buffer];
  }
  double RowCost() const {
    return across.outputs * down.taps * across.taps * (2 + 0.05 * channels);
  }
};

Problem Parse(Call& call, bool backward) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny, kAny});
  const Tensor& y = backward ? call.NextOperand("dy") : call.NextResult("y");
  y.OfType(x.dtype).OfShape({kAny, kAny, x.shape[2]});
  const Tensor& out = backward ? call.NextResult("dx").OfType(x.dtype).OfShape(x.shape) : y;
  call.Finish();
  return {x.dtype,
          ParseSide(call.attributes(), "down", x.shape[0], y.shape[0]),
          ParseSide(call.attributes(), "across", x.shape[1], y.shape[1]),
          x.shape[2],
          {x.data, y.data, out.data},
          BatchOf(call, x, y, out)};
}

constexpr int64_t kPadding = -1;

// Where each tap of a window starts in its image, in row-major order.
void ListTaps(const Problem& p, int64_t row, int64_t column, std::vector<int64_t>& starts) {
  starts.resize(p.down.taps * p.across.taps);
  int64_t* start = starts.data();
  for (int64_t down = 0; down < p.down.taps; ++down) {
    for (int64_t across = 0; across < p.across.taps; ++across) {
      const int64_t y = p.down.InputOf(row, down), x = p.across.InputOf(column, across);
      const bool is_inside = p.down.Has(y) && p.across.Has(x);
      *start++ = is_inside ? (y * p.across.inputs + x) * p.channels : kPadding;
    }
  }
}

template <typename T>
void PoolRow(const Problem& p, int64_t member, int64_t row, std::vector<int64_t>& starts) {
  using A = Wide<T>;
  const T* x = p.At<T>(kX, member);
  T* y = p.At<T>(kOut, member) + row * p.across.outputs * p.channels;
  for (int64_t column = 0; column < p.across.outputs; ++column, y += p.channels) {
    ListTaps(p, row, column, starts);
    ForVectors<A>(p.channels, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> best = Splat(A(-INFINITY));
      Vec<IntLike<A>> is_nan = {};
      for (const int64_t start : starts) {
        if (start == kPadding) continue;
        const Vec<A> value = Load(x + start + c, lanes);
        best = value > best ? value : best;
        is_nan |= value != value;
      }
      Store(y + c, is_nan ? Splat(A(NAN)) : best, lanes);
    });
  }
}

// Adds a row of dy to the rows of dx that `sums` holds, which are the elements [begin, end) of its
// image. As in XLA, a tap takes the lead unless the leader is at least as large.
template <typename T>
void SpreadRow(const Problem& p, int64_t member, int64_t row, std::vector<int64_t>& starts,
               Wide<T>* sums, int64_t begin, int64_t end) {
  using A = Wide<T>;
  using Taps = Vec<IntLike<A>>;
  const T* x = p.At<T>(kX, member);
  const T* dy = p.At<T>(kY, member) + row * p.across.outputs * p.channels;
  for (int64_t column = 0; column < p.across.outputs; ++column, dy += p.channels) {
    ListTaps(p, row, column, starts);
    ForVectors<A>(p.channels, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> best = Splat(A(-INFINITY));
      Taps winner = {}, tap = {};
      for (const int64_t start : starts) {
        const Vec<A> value = start == kPadding ? Splat(A(-INFINITY)) : Load(x + start + c, lanes);
        const auto stays = best >= value;
        winner = stays ? winner : tap;
        best = stays ? best : value;
        tap += 1;
      }
      const Vec<A> gradient = Load(dy + c, lanes);
      for (const int64_t start : starts) {
        if (begin <= start && start < end) {
          A* sum = sums + (start - begin) + c;
          Store(sum, Load(sum, lanes) + (winner == 0 ? gradient : Vec<A>{}), lanes);
        }
        winner -= 1;
      }
    });
  }
}

void Forward(Call& call, Workers& workers) {
  const Problem p = Parse(call, /*backward=*/false);
  const int64_t rows = p.down.outputs;
  const auto pool = [&](int64_t begin, int64_t end, int) {
    std::vector<int64_t> starts;
    for (int64_t index = begin; index < end; ++index) {
      WithFloatType(p.dtype,
                    [&]<typename T>() { PoolRow<T>(p, index / rows, index % rows, starts); });
    }
  };
  workers.ForRanges(p.members.size() * rows, p.RowCost(), pool, /*grain=*/4);
}

// A task owns a band of the rows of dx. Windows that reach into two bands are searched by both.
template <typename T>
void SpreadBands(const Problem& p, Workers& workers) {
  const int64_t height = 8 * std::max(p.down.stride, p.down.taps - 1);
  const int64_t bands = CeilDiv(p.down.inputs, height), in_row = p.across.inputs * p.channels;
  const double cost = 2 * p.RowCost() * p.members.size() * p.down.outputs;
  WorkerScratch<Wide<T>> rooms(workers);
  workers.ForEach(p.members.size() * bands, cost, [&](int64_t task, int worker) {
    const int64_t member = task / bands, top = task % bands * height;
    const int64_t bottom = std::min(top + height, p.down.inputs), size = (bottom - top) * in_row;
    Wide<T>* sums = rooms.Reserve(worker, size);
    std::fill_n(sums, size, 0);
    std::vector<int64_t> starts;
    const int64_t end = p.down.FirstOutputFrom(bottom, 0);
    for (int64_t row = p.down.FirstOutputFrom(top, p.down.taps - 1); row < end; ++row) {
      SpreadRow<T>(p, member, row, starts, sums, top * in_row, bottom * in_row);
    }
    Convert(sums, p.At<T>(kOut, member) + top * in_row, size);
  });
}

void Backward(Call& call, Workers& workers) {
  const Problem p = Parse(call, /*backward=*/true);
  WithFloatType(p.dtype, [&]<typename T>() { SpreadBands<T>(p, workers); });
}

const Registration<Workers> forward("window_max_forward", Forward);
const Registration<Workers> backward("window_max_backward", Backward);

}  // namespace
}  // namespace jax_ops::window_max
