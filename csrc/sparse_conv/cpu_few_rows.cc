#include "sparse_conv/cpu_few_rows.h"

#include <algorithm>

#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"

namespace jax_ops::sparse_conv {
namespace {

template <typename T>
JAX_OPS_INLINE Wide<T> Widen(const T& value) {
  if constexpr (std::is_same_v<T, Wide<T>>) return value;
  return Load(&value, 1)[0];
}

// Some taps of one member. T is the type of the features, and W that of the weight.
template <typename T, typename W>
class Part {
 public:
  using A = Wide<T>;
  using V = Vec<A>;

  Part(const Problem& problem, int64_t member, int64_t first_tap, int64_t end_tap)
      : p_(problem),
        offsets_(problem.members[member]),
        first_tap_(first_tap),
        end_tap_(end_tap),
        ins_(problem.x_channels),
        outs_(problem.y_channels),
        table_(problem.table + offsets_[kTable]),
        x_(static_cast<T*>(problem.x) + offsets_[kX]),
        y_(static_cast<T*>(problem.y) + offsets_[kY]),
        weight_(static_cast<W*>(problem.weight) + offsets_[kWeight]) {}

  // `sums` has the layout of y, with all its members.
  void AddToY(A* sums) const {
    sums += offsets_[kY];
    ForRows(x_, [&](int64_t row, Taps taps, const int32_t* entries) {
      if (outs_ == 1) {
        V total = {};
        ForVectors<A>(ins_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
          for (const int64_t tap : taps) {
            total = Fma(Load(X(entries[tap]) + at, lanes), Load(Weights(tap, at), lanes), total);
          }
        });
        sums[row] += Sum(total);
        return;
      }
      ForVectors<A>(outs_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        V total = Load(sums + row * outs_ + at, lanes);
        for (int64_t in = 0; in < ins_; ++in) {
          V sum = {};
          for (const int64_t tap : taps) {
            sum = Fma(Splat(Widen(X(entries[tap])[in])), Load(Weights(tap, in) + at, lanes), sum);
          }
          total += sum;
        }
        Store(sums + row * outs_ + at, total, lanes);
      });
    });
    AddBias(sums, p_.y_rows, outs_);
  }

  // `sums` has the layout of x, with all its members.
  void AddToX(A* sums) const {
    sums += offsets_[kX];
    ForRows(sums, [&](int64_t row, Taps taps, const int32_t* entries) {
      if (outs_ == 1) return SpreadOneChannel(Widen(*Y(row)), taps, entries, sums);
      if (1 < outs_ && outs_ <= kFewChannels) return SpreadFewChannels(Y(row), taps, entries, sums);
      for (const int64_t tap : taps) {
        for (int64_t in = 0; in < ins_; ++in) {
          V sum = {};
          ForVectors<A>(outs_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
            sum = Fma(Load(Y(row) + at, lanes), Load(Weights(tap, in) + at, lanes), sum);
          });
          sums[entries[tap] * ins_ + in] += Sum(sum);
        }
      }
    });
    AddBias(sums, p_.x_rows, ins_);
  }

  void WriteWeight() const {
    for (int64_t tap = first_tap_; tap < end_tap_; ++tap) {
      struct Product {
        const T *x, *y;
      } room[kMostFewRows];
      int64_t count = 0;
      for (int64_t row = 0; row < p_.y_rows; ++row) {
        const int32_t entry = table_[row * p_.taps + tap];
        const bool is_present = p_.IsRow(entry);
        room[count] = {X(entry * is_present), Y(row)};
        count += is_present;
      }
      const std::span products(room, count);
      if (outs_ == 1) {
        ForVectors<A>(ins_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
          V sum = {};
          for (const auto [x, y] : products) sum = Fma(Load(x + at, lanes), Splat(Widen(*y)), sum);
          Store(Weights(tap, at), sum, lanes);
        });
        continue;
      }
      for (int64_t in = 0; in < ins_; ++in) {
        ForVectors<A>(outs_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
          V sum = {};
          for (const auto [x, y] : products)
            sum = Fma(Splat(Widen(x[in])), Load(y + at, lanes), sum);
          Store(Weights(tap, in) + at, sum, lanes);
        });
      }
    }
  }

 private:
  using Taps = std::span<const int64_t>;

  static constexpr int kFewChannels = std::min(4, kLanes<A>);

  // Calls visit(row of y, taps that it has, its row of the table). All rows take a few taps before
  // any takes more, so those taps' weights stay in the cache. The entries' rows of `scattered`,
  // which has the shape of x, are fetched ahead.
  void ForRows(const auto* scattered, auto visit) const {
    constexpr int64_t kTaps = 256, kCachedElements = 1 << 16;
    const bool fetches = p_.x_rows * ins_ > kCachedElements;
    for (int64_t first = first_tap_; first < end_tap_; first += kTaps) {
      const int64_t end = std::min(first + kTaps, end_tap_);
      for (int64_t row = 0; row < p_.y_rows; ++row) {
        const int32_t* entries = table_ + row * p_.taps;
        int64_t room[kTaps], count = 0;
        for (int64_t tap = first; tap < end; ++tap) {
          room[count] = tap;
          count += p_.IsRow(entries[tap]);  // Presence is too random for a branch.
        }
        const Taps taps(room, count);
        if (fetches) {
          for (const int64_t tap : taps) PrefetchToL2(scattered + entries[tap] * ins_, 0);
        }
        visit(row, taps, entries);
      }
    }
  }

  // With one channel out, a tap's weights lie along the channels of x.
  void SpreadOneChannel(A y, Taps taps, const int32_t* entries, A* sums) const {
    const int64_t whole = ins_ / kLanes<A> * kLanes<A>;
    for (const int64_t tap : taps) {
      A* const to = sums + entries[tap] * ins_;
      for (int64_t in = 0; in < whole; in += kLanes<A>) {
        Store(to + in, Fma(Splat(y), Load(Weights(tap, in)), Load(to + in)));
      }
      // A load would wait long for a recent store of a part of a vector.
      for (int64_t in = whole; in < ins_; ++in) to[in] += y * Widen(*Weights(tap, in));
    }
  }

  // So few products take less time than adding up the lanes of a vector.
  void SpreadFewChannels(const T* y, Taps taps, const int32_t* entries, A* sums) const {
    const V channels = Load(y, int(outs_));
    WithConstant<kFewChannels>(outs_, [&](auto outs) JAX_OPS_INLINE_LAMBDA {
      for (const int64_t tap : taps) {
        const W* weights = Weights(tap, 0);
        for (int64_t in = 0; in < ins_; ++in, weights += outs) {
          A sum = 0;
          for (int out = 0; out < outs; ++out) sum += channels[out] * Widen(weights[out]);
          sums[entries[tap] * ins_ + in] += sum;
        }
      }
    });
  }

  const T* X(int64_t row) const { return x_ + row * ins_; }
  const T* Y(int64_t row) const { return y_ + row * outs_; }
  W* Weights(int64_t tap, int64_t in) const { return weight_ + (tap * ins_ + in) * outs_; }

  void AddBias(A* sums, int64_t rows, int64_t columns) const {
    if (!p_.bias) return;
    const A* bias = static_cast<const A*>(p_.bias) + offsets_[kBias];
    for (int64_t row = 0; row < rows; ++row, sums += columns) {
      if (!p_.biased[offsets_[kBiased] + row]) continue;
      for (int64_t column = 0; column < columns; ++column) sums[column] += bias[column];
    }
  }

  const Problem& p_;
  const Offsets<kBuffers> offsets_;
  const int64_t first_tap_, end_tap_, ins_, outs_;
  const int32_t* const table_;
  const T *const x_, *const y_;
  W* const weight_;
};

// Into how many parts a member's taps are cut. Each may keep sums for `rows_of_sums` rows.
int64_t CountParts(const Problem& p, int64_t rows_of_sums) {
  constexpr int64_t kLeastTaps = 1024, kLeastEntriesOfRow = 16, kMostParts = 16;
  if (p.bias) return 1;  // Each part would add it. Only octrees have one, and they have few taps.
  const int64_t affordable = p.y_rows * p.taps / (kLeastEntriesOfRow * rows_of_sums + 1);
  return std::clamp<int64_t>(std::min(p.taps / kLeastTaps, affordable), 1, kMostParts);
}

// Calls visit(part, its index in its member).
template <typename T, typename W>
void ForParts(const Problem& p, int64_t parts, Workers& workers, auto visit) {
  const double cost = 50 + p.y_rows * p.taps * (2 + 0.2 * p.x_channels * p.y_channels) / parts;
  workers.ForRanges(p.members.size() * parts, cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t index = task % parts;
      visit(Part<T, W>(p, task / parts, p.taps * index / parts, p.taps * (index + 1) / parts),
            index);
    }
  });
}

template <typename T, typename W>
void Convolve(const Problem& p, bool transposed, Workers& workers) {
  using A = Wide<T>;
  T* const out = static_cast<T*>(transposed ? p.x : p.y);
  const int64_t size = transposed ? p.x_size : p.y_size;
  const int64_t parts = CountParts(p, transposed ? p.x_rows : p.y_rows);
  const bool in_place = std::is_same_v<T, A> && parts == 1;
  Scratch<A> room;
  A* const sums = in_place ? reinterpret_cast<A*>(out) : room.Reserve(parts * size);
  workers.ForRanges(parts * size, 0.1, [&](int64_t begin, int64_t end, int) {
    std::fill(sums + begin, sums + end, A(0));
  });
  ForParts<T, W>(p, parts, workers, [&](auto part, int64_t index) {
    transposed ? part.AddToX(sums + index * size) : part.AddToY(sums + index * size);
  });
  if (in_place) return;
  workers.ForRanges(size, 0.2 * parts, [&](int64_t begin, int64_t end, int) {
    ForVectors<A>(end - begin, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> total = {};
      for (int64_t index = 0; index < parts; ++index) {
        total += Load(sums + index * size + begin + at, lanes);
      }
      Store(out + begin + at, total, lanes);
    });
  });
}

}  // namespace

void RunOnFewRows(const Problem& p, Pass pass, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() {
    if (pass == Pass::kWeightGradient) {
      ForParts<T, Wide<T>>(p, CountParts(p, 0), workers,
                           [](auto part, int64_t) { part.WriteWeight(); });
    } else if (p.weight_dtype == p.dtype) {
      Convolve<T, T>(p, pass == Pass::kTransposed, workers);
    } else {
      Convolve<T, Wide<T>>(p, pass == Pass::kTransposed, workers);
    }
  });
}

}  // namespace jax_ops::sparse_conv
