// From images to planes. The activation exists only for one strip at a time.
#include "winograd/cpu_tiles.h"

#include "group_norm/cpu_band.h"
#include "group_norm/cpu_mask.h"
#include "group_norm/mathematics.h"

namespace jax_ops::winograd {
namespace {

using group_norm::Band;
using group_norm::Mask;

// Pixels that follow each other in an image, and their place in a strip's buffer.
template <typename T>
struct Run {
  const T* from;
  float* to;
  int64_t pixels, channels, pitch;
};

template <typename T>
void Widen(const Run<T> run) {
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
    WidenPadded(run.from + pixel * run.channels, run.to + pixel * run.pitch, run.channels);
  }
}

template <typename T>
void Activate(const Run<T> run, const group_norm::Channel<const float*> constants,
              const Mask<float> mask) {
  constexpr int kBand = 4, kWidth = kBand * kLanes<float>;
  const int64_t whole = run.channels - run.channels % kWidth;
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel) {
    const int64_t start = pixel * run.channels;
    const auto step = [&]<int kCount>(int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
      using B = Band<float, kCount>;
      const auto read = [&](const auto* row) JAX_OPS_INLINE_LAMBDA {
        return B::Of(
            [&](int v) JAX_OPS_INLINE_LAMBDA { return Load(row + c + v * kLanes<float>, lanes); });
      };
      const group_norm::Channel<B> channel = {read(constants.centre), read(constants.gain),
                                              read(constants.bias)};
      const B activated = mask.Apply(start + c, channel.Output(read(run.from + start)));
      Unroll<kCount>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        Store(run.to + pixel * run.pitch + c + v * kLanes<float>, activated.vectors[v]);
      });
    };
    for (int64_t c = 0; c < whole; c += kWidth) step.template operator()<kBand>(c, AllLanes());
    ForVectors<float>(run.channels - whole, [&](int64_t c, auto lanes) JAX_OPS_INLINE_LAMBDA {
      step.template operator()<1>(whole + c, lanes);
    });
  }
}

// A strip's pixels in float32, with zeros outside the image.
struct Window {
  float* data;
  int rows, columns;
  int64_t above, before;  // How far it starts ahead of the strip.
  int64_t channels, pitch;

  float* At(int64_t row, int64_t column) const { return data + (row * columns + column) * pitch; }
};

template <typename T>
void Fill(const Problem& p, Image source, const Strip& strip, const Window& window,
          Scratch<uint16_t>& draws) {
  const Member& member = strip.member;
  const bool activates = p.norm && source.buffer == kX;
  const T* image = p.At<T>(source.buffer, member);
  const int64_t left = strip.left - window.before;
  const int64_t begin = std::max<int64_t>(left, 0),
                end = std::min(left + window.columns, source.width);
  for (int row = 0; row < window.rows; ++row) {
    const int64_t y = strip.top - window.above + row;
    if (y < 0 || y >= source.height || begin >= end) {
      std::fill(window.At(row, 0), window.At(row + 1, 0), 0);
      continue;
    }
    std::fill(window.At(row, 0), window.At(row, begin - left), 0);
    std::fill(window.At(row, end - left), window.At(row + 1, 0), 0);
    const int64_t start = (y * source.width + begin) * window.channels;
    const Run<T> run = {image + start, window.At(row, begin - left), end - begin, window.channels,
                        window.pitch};
    if (!activates) {
      Widen(run);
      continue;
    }
    const float* statistics = p.At<float>(kStatistics, member);
    Mask<float> mask;
    if (p.norm->drops) {
      mask =
          Mask<float>(p.At<uint32_t>(kKey, member), *p.At<float>(kRate, member),
                      p.norm->MaskIndex(member[kIndex]) + start, run.pixels * run.channels, draws);
    }
    Activate(run,
             {statistics + group_norm::kCentre * run.channels,
              statistics + group_norm::kGain * run.channels, p.At<float>(kBias, member)},
             mask);
  }
}

template <typename Step>
void TransformStrip(const Window window, const Strip& strip, const Planes& planes,
                    const Upcoming next_strip) {
  const int64_t pitch = planes.pitch();
  for (int64_t slice = 0; slice * kSlice < window.channels; ++slice) {
    for (int tile = 0; tile < strip.tiles; ++tile) {
      const float* corner = window.At(0, tile * kTile) + slice * kSlice;
      float* first = planes.At(slice, 0, strip.row + tile);
      for (int c = 0; c < SliceWidth(slice, window.channels); c += kLanes<float>) {
        const auto read = [&](int row, int column) JAX_OPS_INLINE_LAMBDA {
          return Load(corner + (row * window.columns + column) * window.pitch + c);
        };
        const auto write = [&](int row, int column, V value) JAX_OPS_INLINE_LAMBDA {
          float* to = first + (row * kPatch + column) * pitch + c;
          PrefetchToL2(to, kSlice * sizeof(float));  // The processor cannot follow 36 streams.
          Store(to, value);
        };
        if (c % kLineFloats == 0) next_strip.AskForTile(tile, slice * kSlice + c);
        Transform<Step>(read, write);
      }
    }
  }
}

}  // namespace

void ReadTiles(const Problem& p, Source source, TileRange range, const Planes& planes,
               Scratch<float>& scratch) {
  const bool is_backward = source == Source::kCotangentPatches;
  const int overlap = source == Source::kCotangentTiles ? 0 : kTaps - 1;
  const Image image = source == Source::kInputPatches ? p.x() : p.y(),
              tiled = p.Result(is_backward);
  const auto margin = [&](const WindowSide& side) {
    return !overlap ? 0 : is_backward ? overlap - side.before : side.before;
  };
  Window window;
  window.above = margin(p.down), window.before = margin(p.across);
  window.rows = kTile + overlap;
  window.channels = image.channels;
  // An odd number of cache lines, so that a patch's pixels fall into different sets.
  window.pitch = RoundUp(window.channels, kLineFloats) | kLineFloats;
  window.data = scratch.Reserve(kPatch * (kStripTiles * kTile + 2) * window.pitch);
  Scratch<uint16_t> draws;
  ForStrips(p, tiled, range, [&](const Strip& strip) {
    window.columns = strip.tiles * kTile + overlap;
    WithImageType(p, [&]<typename T>() { Fill<T>(p, image, strip, window, draws); });
    const int64_t right = strip.left + strip.tiles * kTile;
    const int64_t next_top = strip.top + overlap - window.above + (right < tiled.width ? 0 : kTile);
    const Upcoming next(p, image.buffer, strip.member, image, next_top,
                        right < tiled.width ? right : 0);
    if (overlap) {
      TransformStrip<PatchToPoints>(window, strip, planes, next);
    } else {
      TransformStrip<TileToPoints>(window, strip, planes, next);
    }
  });
}

}  // namespace jax_ops::winograd
