// PrRoI's gradient for the feature map. A task owns some bands of an image's rows and visits their
// boxes in order, so each pixel leaves the cache once and no two threads add to it.
#include <vector>

#include "common/cpu/streaming.h"
#include "common/cpu/transpose.h"
#include "prroi/cpu_tables.h"

namespace jax_ops::prroi {
namespace {

// A row of bins that touches the row of pixels in hand.
template <typename A>
struct Contributor {
  int64_t offset;
  A weight;
};

// Adds one box to row `y`. A bin of `dy` has `channels` values, as has a pixel of `row`.
template <typename S, typename A>
void SpreadBox(const BoxTable<A>& table, const BoxFormat& format, const S* dy, int64_t y, A* row,
               int64_t channels, Contributor<A>* contributors) {
  const std::span<const Span<A>> all(table.rows, format.bins_down);
  int64_t count = 0;
  auto rows = std::ranges::partition_point(all, [y](const Span<A>& bin) { return bin.end() <= y; });
  for (; rows != all.end() && rows->first <= y; ++rows) {
    if (y >= rows->end()) continue;  // Rounding can leave the edges of a tiny box out of order.
    contributors[count++] = {(rows - all.begin()) * format.bins_across * channels,
                             rows->weights[y - rows->first].value};
  }
  for (const Span<A> columns : std::span(table.columns, format.bins_across)) {
    const auto spread = [&](int64_t channel, auto vectors, auto lanes) JAX_OPS_INLINE_LAMBDA {
      Vec<A> line[vectors()] = {};
      for (const Contributor<A>& contributor : std::span(contributors, count)) {
        const S* bin = dy + contributor.offset + channel;
        Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          Prefetch(bin + v * kLanes<A>, channels * sizeof(S));
          line[v] = Fma(Splat(contributor.weight), Load(bin + v * kLanes<A>, lanes), line[v]);
        });
      }
      const int64_t pitch = RoundUp(channels, kLanes<A>);
      A* pixel = row + columns.first * pitch + channel;
      for (int64_t x = 0; x < columns.count; ++x, pixel += pitch) {
        const Vec<A> weight = Splat(columns.weights[x].value);
        Unroll<vectors()>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          Store(pixel + v * kLanes<A>, Fma(weight, line[v], Load(pixel + v * kLanes<A>)));
        });
      }
    };
    ForChannelBlocks<A>(0, channels, spread);
    dy += channels;
  }
}

template <typename T>
class Spreader {
 public:
  Spreader(const Problem& problem, Workers& workers)
      : problem_(problem),
        workers_(workers),
        tables_(problem, false, workers),
        images_(problem.members.size() * problem.format.images),
        bands_(CeilDiv(problem.height, kBandRows)),
        boxes_(images_ * bands_, [&](auto add) { ListBoxesByBand(add); }),
        cost_(tables_.Cost(problem.channels) + 0.2 * images_ * problem.image_size()),
        stream_(kCanStream && OutgrowsCache(images_ * problem.image_size() * sizeof(T))),
        buffers_(workers),
        contributors_(workers) {}

  void ChannelsLast() {
    const int64_t height = problem_.height, width = problem_.width, channels = problem_.channels;
    const int64_t pitch = RoundUp(channels, kLanes<A>), bands = images_ * bands_;
    const bool in_place = std::is_same_v<T, A> && pitch == channels && !stream_;
    const auto dy = [&](const BoxTable<A>* const& table) {
      return static_cast<const T*>(problem_.pooled) + table->offsets[kPooled];
    };
    workers_.ForRanges(bands, cost_ / bands, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t image = index / bands_, top = index % bands_ * kBandRows;
        const int64_t pixels = std::min(kBandRows, height - top) * width;
        // A result is dense, so images follow each other through all members.
        T* out = static_cast<T*>(problem_.x) + (image * height + top) * width * channels;
        A* sums = in_place ? reinterpret_cast<A*>(out) : buffers_.Reserve(worker, pixels * pitch);
        SumBand(image, top, dy, sums, channels, worker);
        if (in_place) continue;
        if (pitch == channels) {
          WriteOut(sums, out, pixels * channels, stream_);
        } else {
          Unpad(sums, pixels, pitch, out);
        }
      }
    });
  }

  // A task takes some channels of some rows. It sums with those channels last, and transposes.
  void ChannelsFirst() {
    const int64_t channels = problem_.channels, bins = problem_.bins();
    const int64_t parts = CeilDiv(channels, kPartChannels);
    // Boxes that cross a cut are transposed on both sides, so a piece has several bands.
    const int64_t pieces =
        std::min(CeilDiv(bands_, 4), CeilDiv(2 * workers_.count(), images_ * parts));
    WorkerScratch<A> cotangents(workers_);
    workers_.ForEach(images_ * parts * pieces, cost_, [&](int64_t task, int worker) {
      const int64_t image = task / (parts * pieces), piece = task % pieces;
      const int64_t channel = task / pieces % parts * kPartChannels;
      const int64_t count = std::min(kPartChannels, channels - channel);
      const PixelRange rows = {
          piece * bands_ / pieces * kBandRows,
          std::min((piece + 1) * bands_ / pieces * kBandRows, problem_.height)};
      const auto boxes = tables_.OfImage(image);
      // Where each box's bins start. One that does not reach these rows takes no room.
      std::vector<int64_t> starts(boxes.size() + 1);
      for (size_t box = 0; box < boxes.size(); ++box) {
        const bool reaches = boxes[box]->down.end > rows.first && boxes[box]->down.first < rows.end;
        starts[box + 1] = starts[box] + (reaches ? bins * count : 0);
      }
      A* transposed = cotangents.Reserve(worker, starts.back());
      for (size_t box = 0; box < boxes.size(); ++box) {
        if (starts[box + 1] == starts[box]) continue;
        const T* own = static_cast<const T*>(problem_.pooled) + boxes[box]->offsets[kPooled];
        Transpose(own + channel * bins, bins, transposed + starts[box], count, count, bins);
      }
      const auto dy = [&](const BoxTable<A>* const& table) {
        return transposed + starts[&table - boxes.data()];
      };
      SumPlanes(image, rows, channel, count, dy, worker);
    });
  }

 private:
  using A = Wide<T>;
  using Entry = const BoxTable<A>* const*;  // A box's place among the regular ones.

  static constexpr int64_t kPartChannels = 64, kStretchPixels = 1024;

  void ListBoxesByBand(auto add) const {
    for (const BoxTable<A>* const& table : tables_.regular()) {
      for (int64_t band = table->down.first / kBandRows; band * kBandRows < table->down.end;
           ++band) {
        add(table->image * bands_ + band, &table);
      }
    }
  }

  // Pixels of `sums` are padded to whole vectors. dy(table) gives a box's bins, channels last.
  void SumBand(int64_t image, int64_t top, const auto& dy, A* sums, int64_t channels, int worker) {
    const int64_t bottom = std::min(top + kBandRows, problem_.height);
    const int64_t row_size = problem_.width * RoundUp(channels, kLanes<A>);
    std::fill_n(sums, (bottom - top) * row_size, A(0));
    Contributor<A>* contributors = contributors_.Reserve(worker, problem_.format.bins_down);
    for (const Entry entry : boxes_.Of(image * bands_ + top / kBandRows)) {
      const BoxTable<A>& table = **entry;
      for (int64_t y = std::max(top, table.down.first); y < std::min(bottom, table.down.end); ++y) {
        SpreadBox(table, problem_.format, dy(*entry), y, sums + (y - top) * row_size, channels,
                  contributors);
      }
    }
  }

  // Writes some rows of `count` planes, a stretch of bands at a time.
  void SumPlanes(int64_t image, PixelRange rows, int64_t channel, int64_t count, const auto& dy,
                 int worker) {
    const int64_t width = problem_.width, plane_size = problem_.height * width;
    const int64_t pitch = RoundUp(count, kLanes<A>);
    const int64_t step = RoundUp(CeilDiv(kStretchPixels, width), kBandRows);
    for (int64_t top = rows.first; top < rows.end; top += step) {
      const int64_t height = std::min(step, rows.end - top), pixels = height * width;
      A* sums = buffers_.Reserve(worker, pixels * (pitch + kLanes<A>));
      for (int64_t y = 0; y < height; y += kBandRows) {
        SumBand(image, top + y, dy, sums + y * width * pitch, count, worker);
      }
      T* out = static_cast<T*>(problem_.x) + (image * problem_.channels + channel) * plane_size +
               top * width;
      // A few planes at a time, so that each leaves in one piece.
      A* planes = sums + pixels * pitch;
      for (int64_t first = 0; first < count; first += kLanes<A>) {
        const int64_t few = std::min<int64_t>(kLanes<A>, count - first);
        Transpose(sums + first, pitch, planes, pixels, pixels, few);
        for (int64_t plane = 0; plane < few; ++plane) {
          WriteOut(planes + plane * pixels, out + (first + plane) * plane_size, pixels, stream_);
        }
      }
    }
  }

  void Unpad(const A* row, int64_t pixels, int64_t pitch, T* out) const {
    const int64_t channels = problem_.channels, size = pixels * channels;
    for (int64_t at = 0; at < size; at += channels, row += pitch) {
      // The next pixel overwrites the padding, so only the last few need partial stores.
      at + pitch <= size ? Convert(row, out + at, pitch) : Convert(row, out + at, channels);
    }
  }

  const Problem& problem_;
  Workers& workers_;
  const Tables<A> tables_;
  const int64_t images_, bands_;  // The bands of one image.
  const Buckets<Entry> boxes_;
  const double cost_;
  const bool stream_;
  WorkerScratch<A> buffers_;
  WorkerScratch<Contributor<A>> contributors_;
};

void Backward(const Problem& problem, Workers& workers) {
  if (problem.members.size() * problem.format.images * problem.image_size() == 0) return;
  WithFloatType(problem.dtype, [&]<typename T>() {
    Spreader<T> spreader(problem, workers);
    problem.channels_first ? spreader.ChannelsFirst() : spreader.ChannelsLast();
  });
}

const BothForms<Workers, Pass::kBackward, Backward> backward("prroi_backward",
                                                             "prroi_pyramid_backward");

}  // namespace
}  // namespace jax_ops::prroi
