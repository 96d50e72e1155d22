// PrRoI's gradient for the boxes, on the CPU.
#include <array>

#include "prroi/cpu_reader.h"

namespace jax_ops::prroi {
namespace {

// Asks for some vectors of the pixel that is as far into the next bin as this one is into its own.
// Neighbouring bins share about two pixels.
template <int kVectors, typename S, typename A>
JAX_OPS_INLINE void PrefetchNextBin(const Map<S>& map, const Span<A>& columns, const S* pixel) {
  const int64_t ahead = (columns.count - 1) * map.pixel_stride * sizeof(S);
  Unroll<kVectors * kLanes<A> * sizeof(S) / 64>(
      [&](auto line) JAX_OPS_INLINE_LAMBDA { Prefetch(pixel, ahead + 64 * line); });
}

// Adds a tile's part of the derivatives by x1, y1, x2 and y2 to the lanes of `sums`.
template <typename S, typename A>
JAX_OPS_INLINE void DifferentiateTile(const Map<S>& map, Span<A> rows, Span<A> columns, const S* dy,
                                      Vec<A>* sums) {
  using V = Vec<A>;
  const auto add = [&](int64_t channel, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
    V cotangent[vectors()];
    Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
      Prefetch(dy + channel + v * kLanes<A>, map.pixel_stride * sizeof(S));
      cotangent[v] = Load(dy + channel + v * kLanes<A>, lanes);
    });
    for (int64_t y = 0; y < rows.count; ++y) {
      V line = {}, by_left = {}, by_right = {};
      const S* pixel = map.Corner(rows, columns) + y * map.row_stride + channel;
      for (int64_t x = 0; x < columns.count; ++x, pixel += map.pixel_stride) {
        PrefetchNextBin<vectors()>(map, columns, pixel);
        V halves[2];  // Two chains, for latency.
        Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          const V value = Load(pixel + v * kLanes<A>, lanes);
          halves[v % 2] = v < 2 ? cotangent[v] * value : Fma(cotangent[v], value, halves[v % 2]);
        });
        V product = halves[0];
        if constexpr (vectors() > 1) product += halves[1];
        line = Fma(Splat(columns.weights[x].value), product, line);
        by_left = Fma(Splat(columns.weights[x].by_low), product, by_left);
        by_right = Fma(Splat(columns.weights[x].by_high), product, by_right);
      }
      const Weight<A>& weight = rows.weights[y];
      sums[0] = Fma(Splat(weight.value), by_left, sums[0]);
      sums[1] = Fma(Splat(weight.by_low), line, sums[1]);
      sums[2] = Fma(Splat(weight.value), by_right, sums[2]);
      sums[3] = Fma(Splat(weight.by_high), line, sums[3]);
    }
  };
  ForChannelBlocks<A>(0, map.channels, add);
}

template <typename S, typename A>
__attribute__((noinline)) void DifferentiateLongBin(const Map<S> map, Span<A> rows, Span<A> columns,
                                                    const S* dy, std::array<double, 4>& totals) {
  for (int64_t top = 0; top < rows.count; top += kTileSide) {
    for (int64_t left = 0; left < columns.count; left += kTileSide) {
      Vec<A> sums[4] = {};
      DifferentiateTile(map, rows.Piece(top), columns.Piece(left), dy, sums);
      for (int edge = 0; edge < 4; ++edge) totals[edge] += Sum(sums[edge]);
    }
  }
}

using EdgeSums = std::array<double, 4>;

// The derivatives of the sum of dy times one row of bins, by x1, y1, x2 and y2.
template <typename S, typename A = Wide<S>>
EdgeSums DifferentiateRow(const Map<S> map, const Span<A> rows, std::span<const Span<A>> bins,
                          const S* dy) {
  EdgeSums totals = {};
  Vec<A> sums[4] = {};
  for (const Span<A> columns : bins) {
    if (rows.IsLong() || columns.IsLong()) [[unlikely]] {
      DifferentiateLongBin(map, rows, columns, dy, totals);
    } else {
      DifferentiateTile(map, rows, columns, dy, sums);
    }
    dy += map.pixel_stride;
  }
  for (int edge = 0; edge < 4; ++edge) totals[edge] += Sum(sums[edge]);
  return totals;
}

void BoxBackward(const Problem& problem, Workers& workers) {
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    Reader<T> reader(problem, true, workers);
    const auto boxes = reader.tables.all();
    const int64_t bins = problem.bins(), down = problem.format.bins_down,
                  across = problem.format.bins_across;
    // For each box, then each part, then each row of bins.
    const int64_t count = reader.parts * down;
    Scratch<EdgeSums> partials(boxes.size() * count);
    const auto partials_of = [&](const BoxTable<A>& table) {
      return partials.data() + (&table - boxes.data()) * count;
    };
    const T* const pooled = static_cast<const T*>(problem.pooled);
    if (problem.channels_first) {
      reader.ChannelsFirst(
          [&](const Map<A>& map, const BoxTable<A>& table, int64_t part, A* room, int) {
            const T* dy = pooled + table.offsets[kPooled] + part * reader.part_channels * bins;
            Transpose(dy, bins, room, map.pixel_stride, map.channels, bins);
            for (int64_t row = 0; row < down; ++row) {
              partials_of(table)[part * down + row] =
                  DifferentiateRow<A, A>(map, table.rows[row], {table.columns, size_t(across)},
                                         room + row * across * map.pixel_stride);
            }
          });
    } else {
      reader.ChannelsLast(
          [&](const Map<T>& map, const BoxTable<A>& table, int64_t row, int64_t part, int) {
            const T* dy = pooled + table.offsets[kPooled] + part * reader.part_channels;
            partials_of(table)[part * down + row] =
                DifferentiateRow<T, A>(map, table.rows[row], {table.columns, size_t(across)},
                                       dy + row * across * map.pixel_stride);
          });
    }
    for (const BoxTable<A>& table : boxes) {
      double sums[4] = {};
      for (int64_t index = 0; index < count && table.box.kind == Box::kRegular; ++index) {
        for (int edge = 0; edge < 4; ++edge) sums[edge] += partials_of(table)[index][edge];
      }
      problem.WriteBoxGradient(table.offsets[kBoxGradient], table.box.kind, sums);
    }
  });
}

const BothForms<Workers, Pass::kBoxBackward, BoxBackward> box_backward(
    "prroi_box_backward", "prroi_pyramid_box_backward");

}  // namespace
}  // namespace jax_ops::prroi
