// The gradients of the map, of the boxes, or of both. A task owns some bands of an image's rows and
// visits their boxes in order, so each pixel leaves the cache once and no two threads add to it.
#include <vector>

#include "common/cpu/streaming.h"
#include "common/cpu/transpose.h"
#include "prroi/cpu_box_rows.h"

namespace jax_ops::prroi {
namespace {

template <Pass kPass, typename T>
class Bands {
 public:
  Bands(const Problem& problem, Workers& workers)
      : problem_(problem),
        workers_(workers),
        tables_(problem, kBox, workers),
        images_(problem.members.size() * problem.format.images),
        bands_(problem.image_size() ? CeilDiv(problem.height, kBandRows) : 0),
        parts_(problem.channels_first ? CeilDiv(problem.channels, kPartChannels) : 1),
        boxes_(images_ * bands_, [&](auto add) { ListBoxesByBand(add); }),
        partials_(kBox * boxes_.all().size() * parts_),
        cost_((kMap + kBox) * tables_.Cost(problem.channels) +
              kMap * 0.2 * images_ * problem.image_size()),
        stream_(kCanStream && OutgrowsCache(images_ * problem.image_size() * sizeof(T))),
        buffers_(workers),
        slabs_(workers),
        contributors_(workers) {}

  void Run() {
    if (images_ * bands_ > 0) problem_.channels_first ? ChannelsFirst() : ChannelsLast();
    if (kBox) WriteBoxGradients();
  }

 private:
  using A = Wide<T>;
  using Entry = const BoxTable<A>* const*;  // A box's place among the regular ones.

  static constexpr bool kMap = GivesMapGradient(kPass), kBox = GivesBoxGradient(kPass);
  static constexpr int64_t kPartChannels = 64, kStretchPixels = 1024;

  // Some rows of some of an image's channels.
  struct Piece {
    int64_t image, top, part, channels;
  };

  void ListBoxesByBand(auto add) const {
    for (const BoxTable<A>* const& table : tables_.regular()) {
      const int64_t end = std::min(CeilDiv(table->down.end, kBandRows), bands_);
      for (int64_t band = table->down.first / kBandRows; band < end; ++band) {
        add(table->image * bands_ + band, &table);
      }
    }
  }

  std::span<Entry> BoxesAt(int64_t image, int64_t top) const {
    return boxes_.Of(image * bands_ + top / kBandRows);
  }

  // The members of a batch may share their maps, but never their gradients, which are dense.
  const T* MapOf(int64_t image) const {
    const int64_t images = problem_.format.images;
    return static_cast<const T*>(problem_.x) + problem_.members[image / images][kX] +
           image % images * problem_.image_size();
  }
  T* GradientOf(int64_t image) const {
    return static_cast<T*>(problem_.map_gradient) + image * problem_.image_size();
  }

  void ChannelsLast() {
    const int64_t height = problem_.height, width = problem_.width, channels = problem_.channels;
    const int64_t pitch = RoundUp(channels, kLanes<A>), bands = images_ * bands_;
    const bool in_place = !kMap || (std::is_same_v<T, A> && pitch == channels && !stream_);
    const auto dy = [&](const BoxTable<A>* const& table) {
      return static_cast<const T*>(problem_.pooled) + table->offsets[kPooled];
    };
    workers_.ForRanges(bands, cost_ / bands, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t index = begin; index < end; ++index) {
        const int64_t image = index / bands_, top = index % bands_ * kBandRows;
        const int64_t pixels = std::min(kBandRows, height - top) * width;
        T* out = GradientOf(image) + top * width * channels;
        A* sums = in_place ? reinterpret_cast<A*>(out) : buffers_.Reserve(worker, pixels * pitch);
        SumBand({image, top, 0, channels}, dy, MapOf(image) + top * width * channels, sums, worker);
        if (in_place) continue;
        if (pitch == channels) {
          WriteOut(sums, out, pixels * channels, stream_);
        } else {
          Unpad(sums, pixels, pitch, out);
        }
      }
    });
  }

  // A task takes some channels of some rows. It works with those channels last, and transposes.
  void ChannelsFirst() {
    const int64_t bins = problem_.bins();
    // Boxes that cross a cut are transposed on both sides, so a piece has several bands.
    const int64_t pieces =
        std::min(CeilDiv(bands_, 4), CeilDiv(2 * workers_.count(), images_ * parts_));
    WorkerScratch<A> cotangents(workers_);
    workers_.ForEach(images_ * parts_ * pieces, cost_, [&](int64_t task, int worker) {
      const int64_t image = task / (parts_ * pieces), piece = task % pieces;
      const int64_t part = task / pieces % parts_, channel = part * kPartChannels;
      const int64_t count = std::min(kPartChannels, problem_.channels - channel);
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
      const auto dy = [&](const BoxTable<A>* const& table) -> const A* {
        return transposed + starts[&table - boxes.data()];
      };
      const int64_t step = RoundUp(CeilDiv(kStretchPixels, problem_.width), kBandRows);
      for (int64_t top = rows.first; top < rows.end; top += step) {
        SumPlanes({image, top, part, count}, std::min(step, rows.end - top), dy, worker);
      }
    });
  }

  // `x` and `dx` start at the band's top. dy(table) gives a box's bins. All have the channels last.
  template <typename S>
  void SumBand(const Piece band, const auto& dy, const S* x, A* dx, int worker) {
    const int64_t bottom = std::min(band.top + kBandRows, problem_.height);
    const int64_t x_row = kBox * problem_.width * band.channels;
    const int64_t dx_row = kMap * problem_.width * RoundUp(band.channels, kLanes<A>);
    std::fill_n(dx, (bottom - band.top) * dx_row, A(0));
    Contributor<A>* contributors = contributors_.Reserve(worker, problem_.format.bins_down);
    for (const Entry& entry : BoxesAt(band.image, band.top)) {
      const BoxTable<A>& table = **entry;
      BoxRows<kPass, S> rows(table, problem_.format, dy(*entry), band.channels, x_row,
                             contributors);
      for (int64_t y = std::max(band.top, table.down.first); y < std::min(bottom, table.down.end);
           ++y) {
        rows.Add(y, x + (y - band.top) * x_row, dx + (y - band.top) * dx_row);
      }
      if (kBox) partials_[(&entry - boxes_.all().data()) * parts_ + band.part] = rows.Finish();
    }
  }

  // The same for a stretch of bands, whose planes are transposed on the way in and out.
  void SumPlanes(const Piece stretch, int64_t height, const auto& dy, int worker) {
    const int64_t width = problem_.width, plane_size = problem_.height * width;
    const int64_t count = stretch.channels, pitch = RoundUp(count, kLanes<A>),
                  pixels = height * width;
    const int64_t start = stretch.part * kPartChannels * plane_size + stretch.top * width;
    A* x = slabs_.Reserve(worker, kBox * pixels * count);
    A* sums = buffers_.Reserve(worker, kMap * pixels * (pitch + kLanes<A>));
    if (const auto [first, end] = Touched(stretch, height); kBox && first < end) {
      Transpose(MapOf(stretch.image) + start + first, plane_size, x + first * count, count, count,
                end - first);
    }
    for (int64_t y = 0; y < height; y += kBandRows) {
      SumBand<A>({stretch.image, stretch.top + y, stretch.part, count}, dy,
                 x + kBox * y * width * count, sums + kMap * y * width * pitch, worker);
    }
    // A few planes at a time, so that each leaves in one piece.
    for (int64_t first = 0; kMap && first < count; first += kLanes<A>) {
      const int64_t few = std::min<int64_t>(kLanes<A>, count - first);
      A* planes = sums + pixels * pitch;
      Transpose(sums + first, pitch, planes, pixels, pixels, few);
      for (int64_t plane = 0; plane < few; ++plane) {
        T* out = GradientOf(stretch.image) + start + (first + plane) * plane_size;
        WriteOut(planes + plane * pixels, out, pixels, stream_);
      }
    }
  }

  // From the first to the last of a stretch's pixels that any box has.
  PixelRange Touched(const Piece stretch, int64_t height) const {
    PixelRange all = {height * problem_.width, 0};
    for (int64_t top = stretch.top; kBox && top < stretch.top + height; top += kBandRows) {
      for (const Entry entry : BoxesAt(stretch.image, top)) {
        const int64_t first = std::max<int64_t>((*entry)->down.first - stretch.top, 0);
        const int64_t last = std::min((*entry)->down.end - stretch.top, height) - 1;
        all = {std::min(all.first, first * problem_.width + (*entry)->across.first),
               std::max(all.end, last * problem_.width + (*entry)->across.end)};
      }
    }
    return all;
  }

  // The bands' shares are added in their order, whichever threads found them.
  void WriteBoxGradients() const {
    const auto tables = tables_.all();
    std::vector<EdgeSums> totals(tables.size());
    for (size_t index = 0; index < boxes_.all().size() * parts_; ++index) {
      EdgeSums& total = totals[*boxes_.all()[index / parts_] - tables.data()];
      for (int edge = 0; edge < 4; ++edge) total[edge] += partials_[index][edge];
    }
    for (size_t box = 0; box < tables.size(); ++box) {
      problem_.WriteBoxGradient(tables[box].offsets[kBoxGradient], tables[box].box.kind,
                                totals[box].data());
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
  const int64_t images_, bands_, parts_;  // The bands, and the parts of the channels, of one image.
  const Buckets<Entry> boxes_;
  const Scratch<EdgeSums> partials_;  // For each of those entries, and then each part.
  const double cost_;
  const bool stream_;
  WorkerScratch<A> buffers_, slabs_;
  WorkerScratch<Contributor<A>> contributors_;
};

template <Pass kPass>
void Backward(const Problem& problem, Workers& workers) {
  WithFloatType(problem.dtype, [&]<typename T>() { Bands<kPass, T>(problem, workers).Run(); });
}

template <Pass kPass>
using Kernels = AllForms<Workers, kPass, Backward<kPass>>;
const Kernels<Pass::kBackward> of_map("prroi_backward", "prroi_pyramid_backward",
                                      "roi_align_backward");
const Kernels<Pass::kBoxBackward> of_boxes("prroi_box_backward", "prroi_pyramid_box_backward",
                                           "roi_align_box_backward");
const Kernels<Pass::kBothBackward> of_both("prroi_both_backward", "prroi_pyramid_both_backward",
                                           "roi_align_both_backward");

}  // namespace
}  // namespace jax_ops::prroi
