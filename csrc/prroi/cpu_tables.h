// What the CPU kernels share: each box's weights, clipped to the map, and the boxes of each
// image. Boxes and images are numbered through all members of the batch.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "common/cpu/buckets.h"
#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "prroi/problem.h"

namespace jax_ops::prroi {

// The pixels of one bin along one axis.
template <typename A>
struct Span {
  int64_t first, count;
  Weight<A>* weights;

  int64_t end() const { return first + count; }
  bool IsLong() const { return count > kTileSide; }
  // One side of a tile: the pixels from the one at `start` on.
  Span Piece(int64_t start) const {
    return {first + start, std::min<int64_t>(count - start, kTileSide), weights + start};
  }
};

template <typename A>
struct BoxTable {
  Box box;
  int64_t image;
  Offsets<kBuffers> offsets;  // Of the box's own image, row and bins.
  Span<A>*rows, *columns;     // One for each bin.
  PixelRange down, across;    // All that the box touches.
};

template <typename A>
class Tables {
 public:
  // Without `with_slopes`, the weights' derivatives are left out.
  Tables(const Problem& problem, bool with_slopes, Workers& workers)
      : size_(problem.members.size() * problem.boxes),
        boxes_(size_),
        spans_(size_ * (problem.format.bins_down + problem.format.bins_across)) {
    const std::vector<int64_t> weight_starts = FindSpans(problem);
    weights_.Reserve(weight_starts.back());
    const double cost = 8.0 * weight_starts.back() / std::max<int64_t>(size_, 1);
    workers.ForRanges(size_, cost, [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin; index < end; ++index) {
        const BoxTable<A>& table = boxes_[index];
        if (table.box.kind != Box::kRegular) continue;
        Weight<A>* next = weights_.data() + weight_starts[index];
        const auto weigh = [&](Edges edges, Span<A>* spans, int64_t bins, int64_t size) {
          problem.WithSide(edges, bins, size, [&](const auto side) {
            Weigh(side, {spans, size_t(bins)}, with_slopes, next);
          });
        };
        weigh(table.box.y, table.rows, problem.format.bins_down, problem.height);
        weigh(table.box.x, table.columns, problem.format.bins_across, problem.width);
      }
    });
    SortByImage(problem.members.size() * problem.format.images);
  }

  std::span<const BoxTable<A>> all() const { return {boxes_.data(), size_t(size_)}; }
  // The regular boxes, by image and then from left to right, so that each finds cached what the
  // one before it has touched.
  std::span<const BoxTable<A>* const> regular() const { return by_image_.all(); }
  std::span<const BoxTable<A>* const> OfImage(int64_t image) const { return by_image_.Of(image); }

  // About how many nanoseconds it takes to visit every bin's pixels with this many channels.
  double Cost(int64_t channels) const { return visits_ * (1 + 0.04 * channels); }

 private:
  // Returns where each box's weights start, and their total at the end.
  std::vector<int64_t> FindSpans(const Problem& problem) {
    const BoxFormat& format = problem.format;
    std::vector<int64_t> starts(size_ + 1);
    for (int64_t index = 0; index < size_; ++index) {
      const int64_t member = index / problem.boxes, row = index % problem.boxes;
      BoxTable<A>& table = boxes_[index];
      table.offsets = problem.members[member];
      table.offsets.of[kRois] += row * format.columns;
      table.offsets.of[kBoxGradient] += row * format.columns;
      table.offsets.of[kPooled] += row * problem.bins() * problem.channels;
      table.box = format.Read(table.offsets[kRois]);
      starts[index + 1] = starts[index];
      if (table.box.kind != Box::kRegular) continue;
      table.image = member * format.images + table.box.image;
      table.offsets.of[kX] += table.box.image * problem.image_size();
      table.rows = &spans_[index * (format.bins_down + format.bins_across)];
      table.columns = table.rows + format.bins_down;
      const int64_t down = Cut(problem, table.box.y, problem.height,
                               {table.rows, size_t(format.bins_down)}, table.down);
      const int64_t across = Cut(problem, table.box.x, problem.width,
                                 {table.columns, size_t(format.bins_across)}, table.across);
      starts[index + 1] += down + across;
      visits_ += double(down) * across + problem.bins();
    }
    return starts;
  }

  // Returns the spans' total length.
  static int64_t Cut(const Problem& problem, Edges edges, int64_t size, std::span<Span<A>> spans,
                     PixelRange& whole) {
    int64_t total = 0;
    whole = {size, 0};
    problem.WithSide(edges, spans.size(), size, [&](const auto side) {
      for (size_t bin = 0; bin < spans.size(); ++bin) {
        const PixelRange pixels = side.Pixels(bin);
        spans[bin] = {pixels.first, pixels.end - pixels.first, nullptr};
        total += spans[bin].count;
        whole = {std::min(whole.first, pixels.first), std::max(whole.end, pixels.end)};
      }
    });
    return total;
  }

  static void Weigh(const auto side, std::span<Span<A>> spans, bool with_slopes, Weight<A>*& next) {
    for (size_t bin = 0; bin < spans.size(); ++bin) {
      spans[bin].weights = next;
      const PixelRange pixels = {spans[bin].first, spans[bin].end()};
      if (with_slopes) {
        side.ForWeights(bin, pixels, [&](Weight<double> weight) {
          *next++ = {A(weight.value), A(weight.by_low), A(weight.by_high)};
        });
      } else {
        side.ForWeights(bin, pixels, [&](Weight<double> weight) { next++->value = weight.value; });
      }
    }
  }

  void SortByImage(int64_t images) {
    by_image_.Fill(images, [&](auto add) {
      for (const BoxTable<A>& table : all()) {
        if (table.box.kind == Box::kRegular) add(table.image, &table);
      }
    });
    for (int64_t image = 0; image < images; ++image) {
      const std::span<const BoxTable<A>*> boxes = by_image_.Of(image);
      std::sort(boxes.begin(), boxes.end(), [](const BoxTable<A>* a, const BoxTable<A>* b) {
        return std::pair(a->across.first, a) < std::pair(b->across.first, b);
      });
    }
  }

  int64_t size_;
  Scratch<BoxTable<A>> boxes_;
  Scratch<Span<A>> spans_;
  Scratch<Weight<A>> weights_;
  Buckets<const BoxTable<A>*> by_image_;
  double visits_ = 0;
};

// The kernels go down an image in bands of so many rows, whose pixels then stay in the cache.
constexpr int64_t kBandRows = 4;

// Calls body(channel, vectors, lanes) for blocks that cover the channels and fit in registers.
template <typename A, int kVectors = 8, typename Body>
JAX_OPS_INLINE void ForChannelBlocks(int64_t channel, int64_t end, Body&& body) {
  for (; channel + kVectors * kLanes<A> <= end; channel += kVectors * kLanes<A>) {
    body(channel, std::integral_constant<int, kVectors>(), AllLanes());
  }
  if (channel == end) return;
  if constexpr (kVectors > 1) {
    ForChannelBlocks<A, kVectors / 2>(channel, end, body);
  } else {
    body(channel, std::integral_constant<int, 1>(), int(end - channel));
  }
}

}  // namespace jax_ops::prroi
