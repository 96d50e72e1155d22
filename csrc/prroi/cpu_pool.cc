// The forward pass on the CPU.
#include "common/cpu/streaming.h"
#include "prroi/cpu_reader.h"

namespace jax_ops::prroi {
namespace {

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

// Writes the weighted sum of some rows, each `size` values from its start, in whole vectors.
template <typename S, typename A>
void SumRows(const S* top, int64_t row_stride, const Span<A> rows, int64_t size, A* sums) {
  constexpr int64_t kBytesAhead = 768;
  ForChannelBlocks<A>(0, size, [&](int64_t at, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Vec<A> total[vectors()] = {};
    const S* from = top + at;
    for (int64_t y = 0; y < rows.count; ++y, from += row_stride) {
      const Vec<A> weight = Splat(rows.weights[y].value);
      Unroll<vectors() * kLanes<A> * sizeof(S) / 64>(
          [&](auto line) JAX_OPS_INLINE_LAMBDA { Prefetch(from, kBytesAhead + 64 * line); });
      Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        total[v] = Fma(weight, Load(from + v * kLanes<A>, lanes), total[v]);
      });
    }
    Unroll<vectors()>([&](auto v)
                          JAX_OPS_INLINE_LAMBDA { Store(sums + at + v * kLanes<A>, total[v]); });
  });
}

// Pools rows of bins in two steps: down the pixels' rows into one line, and then along that line.
// So each pixel is read once for a row of bins, and in the order of memory.
template <typename S>
class RowPooler {
 public:
  using A = Wide<S>;

  // With `stream`, the bins go past the cache.
  RowPooler(const Problem& problem, bool stream, const Workers& workers)
      : bins_down_(problem.format.bins_down),
        bins_across_(problem.format.bins_across),
        stream_(stream),
        lines_(workers) {}

  // `out` is the box's first bin.
  void Pool(const Map<S> map, const BoxTable<A>& table, int64_t row, S* out, int worker) {
    const int64_t bin_stride = table.box.x.mirrored ? -map.pixel_stride : map.pixel_stride;
    out += (table.box.y.InResult(row, bins_down_) * bins_across_ +
            table.box.x.InResult(0, bins_across_)) *
           map.pixel_stride;
    const Span<A> rows = table.rows[row];
    const Span<A> across = {table.across.first, table.across.end - table.across.first, nullptr};
    const std::span<const Span<A>> bins(table.columns, bins_across_);
    if (rows.IsLong() || (across.IsLong() && std::ranges::any_of(bins, &Span<A>::IsLong))) {
      for (int64_t bin = 0; bin < bins_across_; ++bin) {
        PoolLargeBin(map, rows, bins[bin], out + bin * bin_stride);
      }
      return;
    }
    const int64_t channels = map.channels;
    A* const line = lines_.Reserve(worker, across.count * channels + kLanes<A>);
    // Pixels that have no other channels between them make one stretch.
    const int64_t stretches = channels == map.pixel_stride ? 1 : across.count;
    for (int64_t x = 0; x < stretches; ++x) {
      SumRows(map.Corner(rows, across) + x * map.pixel_stride, map.row_stride, rows,
              across.count / stretches * channels, line + x * channels);
    }
    for (int64_t bin = 0; bin < bins_across_; ++bin) {
      SumAlong(line + (bins[bin].first - across.first) * channels, bins[bin], channels,
               out + bin * bin_stride, bin_stride);
    }
  }

 private:
  JAX_OPS_INLINE void SumAlong(const A* pixels, const Span<A> columns, int64_t channels, S* out,
                               int64_t bin_stride) const {
    const bool stream = stream_;
    const Output<S> bin(out, stream);
    const auto sum = [&](int64_t channel, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> total[vectors()] = {};
      for (int64_t x = 0; x < columns.count; ++x) {
        const Vec<A> weight = Splat(columns.weights[x].value);
        Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          const Vec<A> value = Load(pixels + x * channels + channel + v * kLanes<A>, lanes);
          total[v] = Fma(weight, value, total[v]);
        });
      }
      Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        if (!stream) Prefetch(out + channel + v * kLanes<A>, bin_stride * sizeof(S));
        bin.Put(channel + v * kLanes<A>, total[v], lanes);
      });
    };
    ForChannelBlocks<A>(0, channels, sum);
  }

  const int64_t bins_down_, bins_across_;
  const bool stream_;
  WorkerScratch<A> lines_;
};

void Forward(const Problem& problem, Workers& workers) {
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    Reader<T> reader(problem, workers);
    T* const pooled = static_cast<T*>(problem.pooled);
    const int64_t bins = problem.bins();
    if (problem.channels_first) {
      RowPooler<A> pooler(problem, false, workers);
      reader.ChannelsFirst(
          [&](const Map<A>& map, const BoxTable<A>& table, int64_t part, A* room, int worker) {
            for (int64_t row = 0; row < problem.format.bins_down; ++row) {
              pooler.Pool(map, table, row, room, worker);
            }
            T* out = pooled + table.offsets[kPooled] + part * reader.part_channels * bins;
            Transpose(room, map.pixel_stride, out, bins, bins, map.channels);
          });
    } else {
      // Bins that end within a cache line would leave it half streamed.
      const int64_t bin_bytes = problem.channels * sizeof(T);
      const bool stream = kCanStream && bin_bytes % 64 == 0 &&
                          OutgrowsCache(reader.tables.all().size() * bins * bin_bytes);
      RowPooler<T> pooler(problem, stream, workers);
      reader.ChannelsLast(
          [&](const Map<T>& map, const BoxTable<A>& table, int64_t row, int64_t part, int worker) {
            T* out = pooled + table.offsets[kPooled] + part * reader.part_channels;
            pooler.Pool(map, table, row, out, worker);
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

const AllForms<Workers, Pass::kForward, Forward> forward("prroi_forward", "prroi_pyramid_forward",
                                                         "roi_align_forward");

}  // namespace
}  // namespace jax_ops::prroi
