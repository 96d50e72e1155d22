// Convolution in narrow groups on the CPU. A vector holds one channel of adjacent groups, so every
// product is lane by lane.
#include <array>
#include <optional>

#include "common/cpu/memory.h"
#include "common/registry.h"
#include "sparse_conv/cpu_pairs.h"

namespace jax_ops::sparse_conv {
namespace {

constexpr int kBlockBits = 8;
constexpr int64_t kBlockRows = 1 << kBlockBits, kBlockColumns = 128;
constexpr int kSlots = 4;  // Vectors of a row that are summed at once.

// Features in the wide type, with each plane of groups padded to whole vectors.
template <typename T>
class Planes {
 public:
  using A = Wide<T>;

  Planes(const void* data, int64_t size, int64_t groups, Workers& workers)
      : groups_(groups), pitch_(RoundUp(groups, kLanes<A>)), data_(static_cast<const A*>(data)) {
    if (std::is_same_v<T, A> && pitch_ == groups) return;
    data_ = copy_.Reserve(Padded(size));
    workers.ForRanges(size / groups, 0.2 * pitch_, [&](int64_t begin, int64_t end, int) {
      for (int64_t plane = begin; plane < end; ++plane) {
        WidenPadded(static_cast<const T*>(data) + plane * groups, &copy_[plane * pitch_], groups);
      }
    });
  }

  int64_t pitch() const { return pitch_; }
  int64_t Padded(int64_t elements) const { return elements / groups_ * pitch_; }
  const A* At(int64_t offset) const { return data_ + Padded(offset); }

 private:
  const int64_t groups_, pitch_;
  const A* data_;
  Scratch<A> copy_;
};

// Calls body(column, within) for the vectors in [begin, end) of a padded row, a few at a time.
// `within` holds where each lies in its plane.
template <typename A>
JAX_OPS_INLINE void ForSlots(int64_t begin, int64_t end, int64_t pitch, auto body) {
  for (int64_t column = begin; column < end; column += kSlots * kLanes<A>) {
    const int count = std::min<int64_t>((end - column) / kLanes<A>, kSlots);
    WithConstant<kSlots>(count, [&](auto slots) JAX_OPS_INLINE_LAMBDA {
      std::array<int64_t, slots()> within;
      for (int slot = 0; slot < slots; ++slot) within[slot] = (column + slot * kLanes<A>) % pitch;
      body(column, within);
    });
  }
}

// sums[pair.target] += the sum over planes of source[pair.source, plane] * weight[plane].
template <typename A, size_t kCount>
__attribute__((noinline)) void AddPairs(std::span<const Pair> pairs, const A* source,
                                        int64_t planes, int64_t pitch,
                                        std::array<int64_t, kCount> within, const A* weight,
                                        int64_t weight_stride, A* sums) {
  const auto add = [&](auto count) JAX_OPS_INLINE_LAMBDA {
    for (const Pair pair : pairs) {
      const A* from = source + pair.source * count * pitch;
      A* to = sums + pair.target * kBlockColumns;
      Vec<A> sum[kCount];
      Unroll<kCount>([&](auto s) JAX_OPS_INLINE_LAMBDA { sum[s] = Load(to + s * kLanes<A>); });
      for (int64_t plane = 0; plane < count; ++plane) {
        Unroll<kCount>([&](auto s) JAX_OPS_INLINE_LAMBDA {
          sum[s] = Fma(Load(from + plane * pitch + within[s]),
                       Load(weight + plane * weight_stride + s * kLanes<A>), sum[s]);
        });
      }
      Unroll<kCount>([&](auto s) JAX_OPS_INLINE_LAMBDA { Store(to + s * kLanes<A>, sum[s]); });
    }
  };
  planes == 1 ? add(std::integral_constant<int64_t, 1>()) : add(planes);
}

// Every matrix of the weight buffer, as [source plane][result plane][padded groups].
template <typename A>
Scratch<A> PackWeights(const Problem& p, bool transposed, int64_t pitch) {
  const int64_t ins = p.x_channels / p.groups, outs = p.y_channels / p.groups;
  Scratch<A> packed(p.weight_size / p.groups * pitch);
  for (int64_t plane = 0; plane < p.weight_size / p.groups; ++plane) {
    const int64_t in = plane / outs % ins, out = plane % outs;
    const int64_t to = transposed ? plane - (in * outs + out) + out * ins + in : plane;
    WidenPadded(static_cast<const A*>(p.weight) + plane * p.groups, &packed[to * pitch], p.groups);
  }
  return packed;
}

template <typename T>
void Convolve(const Problem& p, bool transposed, Workers& workers) {
  using A = Wide<T>;
  const Buffer from = transposed ? kY : kX, to = transposed ? kX : kY;
  const int64_t rows = transposed ? p.x_rows : p.y_rows, members = p.members.size();
  const int64_t columns = transposed ? p.x_channels : p.y_channels;
  if (members * rows * columns == 0) return;
  const int64_t planes = (transposed ? p.y_channels : p.x_channels) / p.groups;
  const Planes<T> source(transposed ? p.y : p.x, transposed ? p.y_size : p.x_size, p.groups,
                         workers);
  const int64_t pitch = source.pitch(), padded = source.Padded(columns);
  const Scratch<A> weights = PackWeights<A>(p, transposed, pitch);
  std::optional<ReversedPairs> reversed;
  if (transposed && !p.symmetric) reversed.emplace(p, kBlockBits, workers);

  WorkerScratch<A> blocks(workers);
  const int64_t down = CeilDiv(rows, kBlockRows), across = CeilDiv(padded, kBlockColumns);
  const double cost =
      members * (p.y_rows * p.taps * (1 + 0.03 * planes * padded) + 0.3 * rows * padded);
  workers.ForEach(members * down * across, cost, [&](int64_t task, int worker) {
    const int64_t member = task / (down * across), block = task % down, top = block * kBlockRows;
    const int64_t left = task / down % across * kBlockColumns;
    const int64_t right = std::min(left + kBlockColumns, padded);
    const int64_t height = std::min(kBlockRows, rows - top);
    const auto offsets = p.members[member];
    A* sums = blocks.Reserve(worker, height * kBlockColumns);
    for (int64_t row = 0; row < height; ++row) {
      std::fill_n(sums + row * kBlockColumns, right - left, A(0));
    }
    const auto add_tap = [&](int64_t tap, std::span<const Pair> pairs) {
      const A* matrix = &weights[source.Padded(offsets[kWeight]) + tap * planes * padded];
      ForSlots<A>(left, right, pitch, [&](int64_t column, auto within) JAX_OPS_INLINE_LAMBDA {
        AddPairs(pairs, source.At(offsets[from]), planes, pitch, within, matrix + column, padded,
                 sums + column - left);
      });
    };
    const int32_t* table = p.table + offsets[kTable];
    if (reversed && planes > 0) {
      reversed->ForTaps(member, block, add_tap);
    } else if (planes > 0 && !IsPadding(p, table + top * p.taps, height)) {
      Pair room[kBlockRows];
      for (int64_t tap = 0; tap < p.taps; ++tap) {
        const int64_t entry = top * p.taps + (transposed ? p.taps - 1 - tap : tap);
        add_tap(tap, GatherPairs(p, table + entry, height, room));
      }
    }

    T* out = static_cast<T*>(transposed ? p.x : p.y) + offsets[to] + top * columns;
    for (int64_t column = left; column < right; column += kLanes<A>) {
      const int64_t group = column % pitch, channel = column / pitch * p.groups + group;
      ForVectors<A>(std::min<int64_t>(p.groups - group, kLanes<A>), [&](int64_t, auto lanes) {
        const Vec<A> bias =
            p.bias ? Load(static_cast<const A*>(p.bias) + offsets[kBias] + channel, lanes)
                   : Vec<A>{};
        for (int64_t row = 0; row < height; ++row) {
          const Vec<A> sum = Load(sums + row * kBlockColumns + column - left);
          const bool biased = p.bias && p.biased[offsets[kBiased] + top + row];
          Store(out + row * columns + channel, biased ? sum + bias : sum, lanes);
        }
      });
    }
  });
}

// sums += x[pair.source] * y[pair.target], over the pairs.
template <typename A, size_t kCount>
__attribute__((noinline)) void AddProducts(std::span<const Pair> pairs, const A* x,
                                           int64_t x_stride, std::array<int64_t, kCount> within,
                                           const A* y, int64_t y_stride, A* sums) {
  Vec<A> sum[kCount] = {};
  for (const Pair pair : pairs) {
    Unroll<kCount>([&](auto s) JAX_OPS_INLINE_LAMBDA {
      sum[s] = Fma(Load(x + pair.source * x_stride + within[s]),
                   Load(y + pair.target * y_stride + s * kLanes<A>), sum[s]);
    });
  }
  Unroll<kCount>([&](auto s) JAX_OPS_INLINE_LAMBDA {
    Store(sums + s * kLanes<A>, Load(sums + s * kLanes<A>) + sum[s]);
  });
}

// The rows are cut into splits by the shapes alone, and the splits are added in order.
template <typename T>
void SumWeightGradient(const Problem& p, Workers& workers) {
  using A = Wide<T>;
  const Planes<T> x(p.x, p.x_size, p.groups, workers), y(p.y, p.y_size, p.groups, workers);
  const int64_t pitch = x.pitch(), planes = p.x_channels / p.groups,
                padded = y.Padded(p.y_channels);
  const int64_t members = p.members.size(), size = p.taps * planes * padded;
  const int64_t splits =
      std::clamp<int64_t>(p.y_rows / std::max(kBlockRows, p.taps * planes), 1, 64);
  Scratch<A> parts(members * splits * size);

  const double cost = members * p.y_rows * p.taps * (1 + 0.03 * planes * padded);
  workers.ForEach(members * splits, cost, [&](int64_t task, int) {
    const auto offsets = p.members[task / splits];
    const int64_t split = task % splits, end = (split + 1) * p.y_rows / splits;
    A* sums = &parts[task * size];
    std::fill_n(sums, size, A(0));
    Pair room[kBlockRows];
    for (int64_t top = split * p.y_rows / splits; top < end; top += kBlockRows) {
      const int32_t* table = p.table + offsets[kTable] + top * p.taps;
      if (IsPadding(p, table, std::min(kBlockRows, end - top))) continue;
      for (int64_t tap = 0; tap < p.taps; ++tap) {
        const auto pairs = GatherPairs(p, table + tap, std::min(kBlockRows, end - top), room);
        ForSlots<A>(0, padded, pitch, [&](int64_t column, auto within) JAX_OPS_INLINE_LAMBDA {
          for (int64_t plane = 0; plane < planes && !pairs.empty(); ++plane) {
            AddProducts(pairs, x.At(offsets[kX]) + plane * pitch, planes * pitch, within,
                        y.At(offsets[kY]) + top * padded + column, padded,
                        sums + (tap * planes + plane) * padded + column);
          }
        });
      }
    }
  });

  const int64_t own = size / pitch;
  workers.ForRanges(members * own, 0.2 * splits * pitch, [&](int64_t begin, int64_t end, int) {
    for (int64_t plane = begin; plane < end; ++plane) {
      const A* first = &parts[plane / own * splits * size + plane % own * pitch];
      ForVectors<A>(p.groups, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        Vec<A> sum = {};
        for (int64_t split = 0; split < splits; ++split) sum += Load(first + split * size + at);
        Store(static_cast<A*>(p.weight) + plane * p.groups + at, sum, lanes);
      });
    }
  });
}

template <Pass kPass>
void Run(Call& call, Workers& workers) {
  const Problem p = Parse(call, kPass, Form::kNarrow);
  WithFloatType(p.dtype, [&]<typename T>() {
    if constexpr (kPass != Pass::kWeightGradient) {
      Convolve<T>(p, kPass == Pass::kTransposed, workers);
    } else if (p.weight_size > 0) {
      SumWeightGradient<T>(p, workers);
    }
  });
}

const Registration<Workers> forward("narrow_conv_forward", Run<Pass::kForward>);
const Registration<Workers> transposed("narrow_conv_transposed", Run<Pass::kTransposed>);
const Registration<Workers> gradient("narrow_conv_weight_gradient", Run<Pass::kWeightGradient>);

}  // namespace
}  // namespace jax_ops::sparse_conv
