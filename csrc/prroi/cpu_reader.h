// How the forward pass reaches the feature map. It vectorises over channels, so a channels-first
// map is transposed a slab at a time.
#pragma once

#include <array>
#include <vector>

#include "common/cpu/transpose.h"
#include "prroi/cpu_tables.h"

namespace jax_ops::prroi {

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

// Shows each regular box its image.
template <typename T>
class Reader {
 public:
  using A = Wide<T>;

  Reader(const Problem& problem, Workers& workers)
      : tables(problem, /*with_slopes=*/false, workers),
        part_channels(problem.channels_first || tables.all().size() * problem.format.bins_down < 16
                          ? std::min<int64_t>(64, RoundUp(problem.channels, kLanes<A>))
                          : problem.channels),
        parts(problem.channels ? CeilDiv(problem.channels, part_channels) : 0),
        problem_(problem),
        workers_(workers) {}

  // Calls visit(map, table, row, part, worker) for each row of bins, with the map in place.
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
    const Buckets<Row> rows(images * bands, [&](auto add) {
      for (const BoxTable<A>* table : tables.regular()) {
        for (int64_t bin = 0; bin < problem_.format.bins_down; ++bin) {
          add(table->image * bands + table->rows[bin].first / band_rows, Row{table, bin});
        }
      }
    });
    const auto read = [&](int64_t begin, int64_t end, int worker) {
      for (int64_t item = begin; item < end; ++item) {
        const auto [table, bin] = rows.all()[item / parts];
        const int64_t part = item % parts;
        visit(Map<T>{static_cast<const T*>(problem_.x), table->offsets[kX] + part * part_channels,
                     problem_.width * channels, channels, ChannelsOf(part)},
              *table, bin, part, worker);
      }
    };
    // Long stretches, so that each thread has its own part of the map in its cache.
    const int64_t items = rows.all().size() * parts;
    const int64_t stretch = CeilDiv(items, kTasksOfWorker * workers_.count());
    workers_.ForRanges(items, tables.Cost(channels) / items, read, stretch);
  }

  // Calls visit(map, table, part, bins, worker) with a transposed slab, and room for one box's
  // bins.
  void ChannelsFirst(auto&& visit) {
    const auto ordered = InReadingOrder();
    const std::vector<Boxes> groups = Group(ordered);
    WorkerScratch<A> slabs(workers_), bins(workers_);
    const auto task = [&](int64_t index, int worker) {
      const Boxes boxes = groups[index / parts];
      const Map<A> map = LoadSlab(boxes, index % parts, slabs, worker);
      A* room = bins.Reserve(worker, problem_.bins() * part_channels);
      for (const BoxTable<A>* table : boxes) visit(map, *table, index % parts, room, worker);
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

}  // namespace jax_ops::prroi
