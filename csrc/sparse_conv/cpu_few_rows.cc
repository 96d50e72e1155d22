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

// One member's buffers. T is the type of the features, and W that of the weight.
template <typename T, typename W>
class Member {
 public:
  using A = Wide<T>;

  Member(const Problem& problem, int64_t index)
      : p_(problem),
        offsets_(problem.members[index]),
        ins_(problem.x_channels),
        outs_(problem.y_channels),
        table_(problem.table + offsets_[kTable]),
        x_(static_cast<T*>(problem.x) + offsets_[kX]),
        y_(static_cast<T*>(problem.y) + offsets_[kY]),
        weight_(static_cast<W*>(problem.weight) + offsets_[kWeight]) {}

  void WriteY() const {
    const int64_t pitch = RoundUp(outs_, kLanes<A>);
    const Scratch<A> sums(p_.y_rows * pitch);
    std::fill_n(sums.data(), p_.y_rows * pitch, A(0));
    ForEntries(x_, [&](int64_t row, int64_t tap, int64_t entry) {
      ForVectors<A>(outs_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        Vec<A> sum = {};
        for (int64_t in = 0; in < ins_; ++in) {
          sum = Fma(Splat(Widen(x_[entry * ins_ + in])), Load(Weights(tap, in) + at, lanes), sum);
        }
        Store(&sums[row * pitch + at], Load(&sums[row * pitch + at]) + sum);
      });
    });
    AddBias(sums.data(), p_.y_rows, outs_, pitch);
    for (int64_t row = 0; row < p_.y_rows; ++row) {
      Convert(sums.data() + row * pitch, y_ + row * outs_, outs_);
    }
  }

  // `sums` has the layout of x, with all its members.
  void AddToX(A* sums) const {
    sums += offsets_[kX];
    ForEntries(sums, [&](int64_t row, int64_t tap, int64_t entry) {
      for (int64_t in = 0; in < ins_; ++in) {
        Vec<A> sum = {};
        ForVectors<A>(outs_, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
          sum = Fma(Load(y_ + row * outs_ + at, lanes), Load(Weights(tap, in) + at, lanes), sum);
        });
        sums[entry * ins_ + in] += Sum(sum);
      }
    });
    AddBias(sums, p_.x_rows, ins_, ins_);
  }

  void WriteWeight() const {
    std::fill_n(weight_, p_.taps * ins_ * outs_, A(0));
    ForEntries(x_, [&](int64_t row, int64_t tap, int64_t entry) {
      const T* __restrict y = y_ + row * outs_;
      for (int64_t in = 0; in < ins_; ++in) {
        const A x = Widen(x_[entry * ins_ + in]);
        A* sums = Weights(tap, in);
        for (int64_t out = 0; out < outs_; ++out) sums[out] += x * Widen(y[out]);
      }
    });
  }

 private:
  // Calls visit(row of y, tap, row of x) for the entries that are present, row by row. Their rows
  // of `scattered`, which has the shape of x, are fetched ahead.
  void ForEntries(const auto* scattered, auto visit) const {
    constexpr int64_t kTaps = 256;
    const int32_t* table = table_;
    for (int64_t row = 0; row < p_.y_rows; ++row, table += p_.taps) {
      for (int64_t first = 0; first < p_.taps; first += kTaps) {
        int64_t room[kTaps], count = 0;
        for (int64_t tap = first; tap < std::min(first + kTaps, p_.taps); ++tap) {
          room[count] = tap;
          count += p_.IsRow(table[tap]);  // Presence is too random for a branch.
        }
        const std::span present(room, count);
        for (const int64_t tap : present) PrefetchToL2(scattered + table[tap] * ins_, 0);
        for (const int64_t tap : present) visit(row, tap, table[tap]);
      }
    }
  }

  W* Weights(int64_t tap, int64_t in) const { return weight_ + (tap * ins_ + in) * outs_; }

  void AddBias(A* sums, int64_t rows, int64_t columns, int64_t pitch) const {
    if (!p_.bias) return;
    const A* bias = static_cast<const A*>(p_.bias) + offsets_[kBias];
    for (int64_t row = 0; row < rows; ++row, sums += pitch) {
      if (!p_.biased[offsets_[kBiased] + row]) continue;
      for (int64_t column = 0; column < columns; ++column) sums[column] += bias[column];
    }
  }

  const Problem& p_;
  const Offsets<kBuffers> offsets_;
  const int64_t ins_, outs_;
  const int32_t* const table_;
  T *const x_, *const y_;
  W* const weight_;
};

template <typename T, typename W>
void ForMembers(const Problem& p, Workers& workers, auto visit) {
  const double cost = 50 + p.y_rows * p.taps * (2 + 0.2 * p.x_channels * p.y_channels);
  workers.ForRanges(p.members.size(), cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t index = begin; index < end; ++index) visit(Member<T, W>(p, index));
  });
}

template <typename T, typename W>
void Convolve(const Problem& p, bool transposed, Workers& workers) {
  using A = Wide<T>;
  if (!transposed) return ForMembers<T, W>(p, workers, [](auto member) { member.WriteY(); });
  constexpr bool kInPlace = std::is_same_v<T, A>;
  Scratch<A> room;
  A* const sums = kInPlace ? static_cast<A*>(p.x) : room.Reserve(p.x_size);
  workers.ForRanges(p.x_size, 0.1, [&](int64_t begin, int64_t end, int) {
    std::fill(sums + begin, sums + end, A(0));
  });
  ForMembers<T, W>(p, workers, [&](auto member) { member.AddToX(sums); });
  if constexpr (!kInPlace) {
    workers.ForRanges(p.x_size, 0.2, [&](int64_t begin, int64_t end, int) {
      Convert(sums + begin, static_cast<T*>(p.x) + begin, end - begin);
    });
  }
}

}  // namespace

void RunOnFewRows(const Problem& p, Pass pass, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() {
    if (pass == Pass::kWeightGradient) {
      ForMembers<T, Wide<T>>(p, workers, [](auto member) { member.WriteWeight(); });
    } else if (p.weight_dtype == p.dtype) {
      Convolve<T, T>(p, pass == Pass::kTransposed, workers);
    } else {
      Convolve<T, Wide<T>>(p, pass == Pass::kTransposed, workers);
    }
  });
}

}  // namespace jax_ops::sparse_conv
