// The two PrRoI kernels that read the feature map: the forward pass and the boxes' gradient.
// Both vectorise over channels, so a channels-first map is transposed a slab at a time.
#include <array>
#include <vector>

#include "common/cpu/transpose.h"
#include "prroi/cpu_tables.h"

namespace jax_ops::prroi {
namespace {

// Some channels of an image, channels last. Pixel (y, x) starts at data[origin + y * row_stride +
// x * pixel_stride], and bins are as far apart as pixels.
template <typename S>
struct Map {
  const S* data;
  int64_t origin, row_stride, pixel_stride, channels;

  template <typename A>
  const S* Corner(const Span<A>& rows, const Span<A>& columns) const {
    return data + (origin + rows.first * row_stride + columns.first * pixel_stride);
  }
};

// Asks for some vectors of the pixel that is as far into the next bin as this one is into its own.
// Neighbouring bins share about two pixels.
template <int kVectors, typename S, typename A>
JAX_OPS_INLINE void PrefetchNextBin(const Map<S>& map, const Span<A>& columns, const S* pixel) {
  const int64_t ahead = (columns.count - 1) * map.pixel_stride * sizeof(S);
  Unroll<kVectors * kLanes<A> * sizeof(S) / 64>(
      [&](auto line) JAX_OPS_INLINE_LAMBDA { Prefetch(pixel, ahead + 64 * line); });
}

// Adds the weighted pixels of a tile, in some vectors of channels, to `total`.
template <int kVectors, typename S, typename A>
JAX_OPS_INLINE void AddTile(const Map<S>& map, Span<A> rows, Span<A> columns, int64_t channel,
                            auto lanes, Vec<A>* total) {
  for (int64_t y = 0; y < rows.count; ++y) {
    Vec<A> line[kVectors] = {};  // Summing each row apart keeps a large tile accurate.
    const S* pixel = map.Corner(rows, columns) + y * map.row_stride + channel;
    for (int64_t x = 0; x < columns.count; ++x, pixel += map.pixel_stride) {
      const Vec<A> weight = Splat(columns.weights[x].value);
      Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        line[v] = Fma(weight, Load(pixel + v * kLanes<A>, lanes), line[v]);
      });
    }
    const Vec<A> weight = Splat(rows.weights[y].value);
    Unroll<kVectors>([&](auto v)
                         JAX_OPS_INLINE_LAMBDA { total[v] = Fma(weight, line[v], total[v]); });
  }
}

template <typename S, typename A>
__attribute__((noinline)) void PoolLargeBin(const Map<S> map, Span<A> rows, Span<A> columns,
                                            S* out) {
  const auto pool = [&](int64_t channel, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
    constexpr int kCount = vectors() * kLanes<A>;
    double totals[kCount] = {};
    for (int64_t top = 0; top < rows.count; top += kTileSide) {
      for (int64_t left = 0; left < columns.count; left += kTileSide) {
        Vec<A> tile[vectors()] = {};
        AddTile<vectors()>(map, rows.Piece(top), columns.Piece(left), channel, lanes, tile);
        for (int at = 0; at < kCount; ++at) totals[at] += tile[at / kLanes<A>][at % kLanes<A>];
      }
    }
    A rounded[kCount];
    std::copy_n(totals, kCount, rounded);
    Convert(rounded, out + channel, std::min<int64_t>(kCount, map.channels - channel));
  };
  ForChannelBlocks<A, 4>(0, map.channels, pool);
}

// So few pixels are summed in one float32 chain without drift.
constexpr int64_t kSmallBin = 256;

// Pools one row of a box's bins.
template <typename S, typename A = Wide<S>>
void PoolRow(const Map<S> map, const Span<A> rows, std::span<const Span<A>> bins, S* out) {
  for (const Span<A> columns : bins) {
    const auto pool = [&](int64_t channel, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> total[vectors()] = {};
      for (int64_t y = 0; y < rows.count; ++y) {
        const Vec<A> down = Splat(rows.weights[y].value);
        const S* pixel = map.Corner(rows, columns) + y * map.row_stride + channel;
        for (int64_t x = 0; x < columns.count; ++x, pixel += map.pixel_stride) {
          PrefetchNextBin<vectors()>(map, columns, pixel);
          const Vec<A> weight = down * Splat(columns.weights[x].value);
          Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
            total[v] = Fma(weight, Load(pixel + v * kLanes<A>, lanes), total[v]);
          });
        }
      }
      Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        Prefetch(out + channel + v * kLanes<A>, map.pixel_stride * sizeof(S));
        Store(out + channel + v * kLanes<A>, total[v], lanes);
      });
    };
    if (rows.count * columns.count > kSmallBin) [[unlikely]] {
      PoolLargeBin(map, rows, columns, out);
    } else {
      ForChannelBlocks<A>(0, map.channels, pool);
    }
    out += map.pixel_stride;
  }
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

// Shows each regular box its image.
template <typename T>
class Reader {
 public:
  using A = Wide<T>;

  Reader(const Problem& problem, bool with_slopes, Workers& workers)
      : tables(problem, with_slopes, workers),
        part_channels(problem.channels_first || tables.all().size() * problem.format.bins_down < 16
                          ? std::min<int64_t>(64, RoundUp(problem.channels, kLanes<A>))
                          : problem.channels),
        parts(problem.channels ? CeilDiv(problem.channels, part_channels) : 0),
        problem_(problem),
        workers_(workers) {}

  // Calls visit(map, table, row, part) for each row of bins, with the map in place.
  void ChannelsLast(auto&& visit) {
    struct Row {
      const BoxTable<A>* table;
      int64_t bin;
    };
    if (tables.regular().size() * parts == 0) return;
    const int64_t channels = problem_.channels, images = tables.regular().back()->image + 1;
    // Where boxes are scarce the bands are taller, or they would outnumber the rows of bins.
    const int64_t count = tables.regular().size() * problem_.format.bins_down;
    const int64_t band_rows = std::max(kBandRows, images * problem_.height / count);
    const int64_t bands = problem_.height / band_rows + 1;  // A bin may start below the last row.
    const Bands<Row> rows(images * bands, [&](auto add) {
      for (const BoxTable<A>* table : tables.regular()) {
        for (int64_t bin = 0; bin < problem_.format.bins_down; ++bin) {
          add(table->image * bands + table->rows[bin].first / band_rows, Row{table, bin});
        }
      }
    });
    const auto read = [&](int64_t begin, int64_t end, int) {
      for (int64_t item = begin; item < end; ++item) {
        const auto [table, bin] = rows.all()[item / parts];
        const int64_t part = item % parts;
        visit(Map<T>{static_cast<const T*>(problem_.x), table->offsets[kX] + part * part_channels,
                     problem_.width * channels, channels, ChannelsOf(part)},
              *table, bin, part);
      }
    };
    // Long stretches, so that each thread has its own part of the map in its cache.
    const int64_t items = rows.all().size() * parts;
    const int64_t stretch = CeilDiv(items, kTasksOfWorker * workers_.count());
    workers_.ForRanges(items, tables.Cost(channels) / items, read, stretch);
  }

  // Calls visit(map, table, part, bins) with a transposed slab, and room for one box's bins.
  void ChannelsFirst(auto&& visit) {
    const auto ordered = InReadingOrder();
    const std::vector<Boxes> groups = Group(ordered);
    WorkerScratch<A> slabs(workers_), bins(workers_);
    const auto task = [&](int64_t index, int worker) {
      const Boxes boxes = groups[index / parts];
      const Map<A> map = LoadSlab(boxes, index % parts, slabs, worker);
      A* room = bins.Reserve(worker, problem_.bins() * part_channels);
      for (const BoxTable<A>* table : boxes) visit(map, *table, index % parts, room);
    };
    workers_.ForEach(groups.size() * parts, 2 * tables.Cost(problem_.channels), task);
  }

  const Tables<A> tables;
  const int64_t part_channels, parts;

 private:
  static constexpr int64_t kTasksOfWorker = 16;

  using Boxes = std::span<const BoxTable<A>* const>;

  int64_t ChannelsOf(int64_t part) const {
    return std::min(part_channels, problem_.channels - part * part_channels);
  }

  // By strips of an image, so that a box finds cached what the one before it has read.
  std::vector<const BoxTable<A>*> InReadingOrder() const {
    std::vector<const BoxTable<A>*> boxes(tables.regular().begin(), tables.regular().end());
    std::ranges::sort(boxes, {}, [](const BoxTable<A>* box) {
      return std::array{box->image, (box->down.first + box->down.end) / 24, box->across.first};
    });
    return boxes;
  }

  // The boxes of an image share a slab, unless the workers would then have too few tasks.
  std::vector<Boxes> Group(Boxes all) const {
    const size_t most = std::max<size_t>(CeilDiv(all.size() * parts, 2 * workers_.count()), 16);
    std::vector<Boxes> groups;
    for (size_t start = 0; start < all.size(); start += groups.back().size()) {
      size_t count = 1;
      while (count < most && start + count < all.size() &&
             all[start + count]->image == all[start]->image) {
        ++count;
      }
      groups.push_back(all.subspan(start, count));
    }
    return groups;
  }

  // Transposes, of each row, the stretch that the boxes touch.
  Map<A> LoadSlab(Boxes boxes, int64_t part, WorkerScratch<A>& slabs, int worker) const {
    const int64_t height = problem_.height, width = problem_.width;
    std::vector<PixelRange> touched(height, {width, 0});
    int64_t top = height, bottom = 0;
    for (const BoxTable<A>* table : boxes) {
      top = std::min(top, table->down.first);
      bottom = std::max(bottom, table->down.end);
      for (int64_t y = table->down.first; y < table->down.end; ++y) {
        touched[y] = {std::min(touched[y].first, table->across.first),
                      std::max(touched[y].end, table->across.end)};
      }
    }
    const int64_t row_stride = width * part_channels, plane = height * width;
    A* slab = slabs.Reserve(worker, (bottom - top) * row_stride);
    const T* image =
        static_cast<const T*>(problem_.x) + boxes[0]->offsets[kX] + part * part_channels * plane;
    std::vector<PixelRange> runs;  // Within a plane. Stretches that nearly meet are joined.
    for (int64_t y = top; y < bottom; ++y) {
      const PixelRange own = {y * width + touched[y].first, y * width + touched[y].end};
      if (own.first >= own.end) continue;
      if (runs.empty() || own.first > runs.back().end + 32) runs.push_back(own);
      runs.back().end = own.end;
    }
    // A few planes at a time, so that the prefetcher can follow them, and few enough pixels that
    // their part of the slab stays in the cache until all its channels are written.
    constexpr int64_t kPixels = 768;
    for (const PixelRange run : runs) {
      const int64_t step = CeilDiv(run.end - run.first, CeilDiv(run.end - run.first, kPixels));
      for (int64_t first = run.first; first < run.end; first += step) {
        Transpose(image + first, plane, slab + (first - top * width) * part_channels, part_channels,
                  ChannelsOf(part), std::min(step, run.end - first));
      }
    }
    return {slab, -top * row_stride, row_stride, part_channels, ChannelsOf(part)};
  }

  const Problem& problem_;
  Workers& workers_;
};

void Forward(const Problem& problem, Workers& workers) {
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    Reader<T> reader(problem, false, workers);
    T* const pooled = static_cast<T*>(problem.pooled);
    const int64_t bins = problem.bins(), across = problem.format.bins_across;
    if (problem.channels_first) {
      reader.ChannelsFirst([&](const Map<A>& map, const BoxTable<A>& table, int64_t part, A* room) {
        for (int64_t row = 0; row < problem.format.bins_down; ++row) {
          PoolRow<A, A>(map, table.rows[row], {table.columns, size_t(across)},
                        room + row * across * map.pixel_stride);
        }
        T* out = pooled + table.offsets[kPooled] + part * reader.part_channels * bins;
        Transpose(room, map.pixel_stride, out, bins, bins, map.channels);
      });
    } else {
      reader.ChannelsLast(
          [&](const Map<T>& map, const BoxTable<A>& table, int64_t row, int64_t part) {
            T* out = pooled + table.offsets[kPooled] + part * reader.part_channels;
            PoolRow<T, A>(map, table.rows[row], {table.columns, size_t(across)},
                          out + row * across * map.pixel_stride);
          });
    }
    for (const BoxTable<A>& table : reader.tables.all()) {
      if (table.box.kind == Box::kRegular || table.box.kind == Box::kElsewhere) continue;
      const Vec<A> fill = Splat<A>(table.box.kind == Box::kInvalid ? NAN : 0);
      T* out = pooled + table.offsets[kPooled];
      ForVectors<A>(bins * problem.channels,
                    [&](int64_t at, auto lanes) { Store(out + at, fill, lanes); });
    }
  });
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
      reader.ChannelsFirst([&](const Map<A>& map, const BoxTable<A>& table, int64_t part, A* room) {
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
          [&](const Map<T>& map, const BoxTable<A>& table, int64_t row, int64_t part) {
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

const BothForms<Workers, Pass::kForward, Forward> forward("prroi_forward", "prroi_pyramid_forward");
const BothForms<Workers, Pass::kBoxBackward, BoxBackward> box_backward(
    "prroi_box_backward", "prroi_pyramid_box_backward");

}  // namespace
}  // namespace jax_ops::prroi
