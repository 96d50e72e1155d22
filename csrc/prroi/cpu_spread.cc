// PrRoI's gradient for the feature map. A task owns some rows of an image and visits that image's
// boxes in order, so each pixel leaves the cache once and no two threads add to it.
#include <vector>

#include "common/cpu/streaming.h"
#include "common/cpu/transpose.h"
#include "common/registry.h"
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
  int64_t count = 0;
  for (int64_t bin = 0; bin < format.bins_down; ++bin) {
    const Span<A>& rows = table.rows[bin];
    if (y < rows.first || y >= rows.first + rows.count) continue;
    contributors[count++] = {bin * format.bins_across * channels,
                             rows.weights[y - rows.first].value};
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
        tables_(problem, workers),
        images_(problem.members.size() * problem.format.images),
        cost_(tables_.Cost(problem.channels) + 0.2 * images_ * problem.image_size()),
        buffers_(workers),
        contributors_(workers) {}

  void ChannelsLast() {
    const int64_t height = problem_.height, width = problem_.width, channels = problem_.channels;
    const int64_t pitch = RoundUp(channels, kLanes<A>), rows = images_ * height;
    const bool stream = kCanStream && OutgrowsCache(images_ * problem_.image_size() * sizeof(T));
    const bool in_place = std::is_same_v<T, A> && pitch == channels && !stream;
    const auto dy = [&](const BoxTable<A>& table) {
      return static_cast<const T*>(problem_.pooled) + table.offsets[kPooled];
    };
    workers_.ForRanges(rows, cost_ / rows, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t index = begin; index < end; ++index) {
        // A result is dense, so images follow each other through all members.
        T* out = static_cast<T*>(problem_.x) + index * width * channels;
        A* row = in_place ? reinterpret_cast<A*>(out) : buffers_.Reserve(worker, width * pitch);
        SumRow(index / height, index % height, dy, row, channels, worker);
        if (in_place) continue;
        if (pitch == channels) {
          WriteOut(row, out, width * channels, stream);
        } else {
          Unpad(row, pitch, out);
        }
      }
    });
  }

  // Sums a band of rows with some channels last, then transposes it.
  void ChannelsFirst() {
    constexpr int64_t kPartChannels = 64, kBandPixels = 1024;
    const int64_t height = problem_.height, width = problem_.width, channels = problem_.channels;
    const int64_t bins = problem_.bins();
    const auto boxes = tables_.all();
    Scratch<A> transposed(boxes.size() * bins * channels);
    // By part, then by box, then by bin: a task reads adjacent lines.
    const auto place = [&](const BoxTable<A>& table, int64_t channel, int64_t count) {
      return transposed.data() + (channel * boxes.size() + (&table - boxes.data()) * count) * bins;
    };
    const auto regular = tables_.regular();
    workers_.ForRanges(regular.size(), 0.4 * bins * channels, [&](int64_t begin, int64_t end, int) {
      for (const BoxTable<A>* table : regular.subspan(begin, end - begin)) {
        const T* dy = static_cast<const T*>(problem_.pooled) + table->offsets[kPooled];
        for (int64_t channel = 0; channel < channels; channel += kPartChannels) {
          const int64_t count = std::min(kPartChannels, channels - channel);
          Transpose(dy + channel * bins, bins, place(*table, channel, count), count, count, bins);
        }
      }
    });

    const int64_t bands = std::min(height, CeilDiv(height * width, kBandPixels));
    const int64_t parts = CeilDiv(channels, kPartChannels);
    const bool stream = kCanStream && OutgrowsCache(images_ * problem_.image_size() * sizeof(T));
    workers_.ForEach(images_ * parts * bands, cost_, [&](int64_t task, int worker) {
      const int64_t image = task / (parts * bands), band = task % bands;
      const int64_t channel = task / bands % parts * kPartChannels;
      const int64_t count = std::min(kPartChannels, channels - channel);
      const int64_t top = band * height / bands, rows = (band + 1) * height / bands - top;
      const int64_t pitch = RoundUp(count, kLanes<A>);
      A* buffer = buffers_.Reserve(worker, rows * width * (pitch + kLanes<A>));
      const auto dy = [&](const BoxTable<A>& table) -> const A* {
        return place(table, channel, count);
      };
      for (int64_t y = 0; y < rows; ++y) {
        SumRow(image, top + y, dy, buffer + y * width * pitch, count, worker);
      }
      T* out = static_cast<T*>(problem_.x) + ((image * channels + channel) * height + top) * width;
      // A few planes at a time, so that each leaves in one piece.
      const int64_t pixels = rows * width;
      A* planes = buffer + pixels * pitch;
      for (int64_t first = 0; first < count; first += kLanes<A>) {
        const int64_t few = std::min<int64_t>(kLanes<A>, count - first);
        Transpose(buffer + first, pitch, planes, pixels, pixels, few);
        for (int64_t plane = 0; plane < few; ++plane) {
          WriteOut(planes + plane * pixels, out + (first + plane) * height * width, pixels, stream);
        }
      }
    });
  }

 private:
  using A = Wide<T>;

  // Pixels of `row` are padded to whole vectors. dy(table) gives a box's bins, channels last.
  void SumRow(int64_t image, int64_t y, const auto& dy, A* row, int64_t channels, int worker) {
    std::fill_n(row, problem_.width * RoundUp(channels, kLanes<A>), A(0));
    Contributor<A>* contributors = contributors_.Reserve(worker, problem_.format.bins_down);
    for (const BoxTable<A>* table : tables_.OfImage(image)) {
      if (y < table->down.first || y >= table->down.end) continue;
      SpreadBox(*table, problem_.format, dy(*table), y, row, channels, contributors);
    }
  }

  void Unpad(const A* row, int64_t pitch, T* out) const {
    const int64_t channels = problem_.channels, size = problem_.width * channels;
    for (int64_t at = 0; at < size; at += channels, row += pitch) {
      // The next pixel overwrites the padding, so only the last few need partial stores.
      at + pitch <= size ? Convert(row, out + at, pitch) : Convert(row, out + at, channels);
    }
  }

  const Problem& problem_;
  Workers& workers_;
  const Tables<A> tables_;
  const int64_t images_;
  const double cost_;
  WorkerScratch<A> buffers_;
  WorkerScratch<Contributor<A>> contributors_;
};

void Backward(Call& call, Workers& workers) {
  const Problem problem = Parse(call, Pass::kBackward);
  if (problem.members.size() * problem.format.images * problem.image_size() == 0) return;
  WithFloatType(problem.dtype, [&]<typename T>() {
    Spreader<T> spreader(problem, workers);
    problem.channels_first ? spreader.ChannelsFirst() : spreader.ChannelsLast();
  });
}

const Registration<Workers> backward("prroi_backward", Backward);

}  // namespace
}  // namespace jax_ops::prroi
