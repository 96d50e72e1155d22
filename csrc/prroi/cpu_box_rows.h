// One box's part of both gradients, on one row of pixels. The bins that touch the row are blended
// in registers, so each of the cotangent's values is read once for the map and the edges alike.
#pragma once

#include <array>

#include "prroi/cpu_tables.h"

namespace jax_ops::prroi {

using EdgeSums = std::array<double, 4>;  // The derivatives by x1, y1, x2 and y2.

// A row of bins that touches the row of pixels in hand.
template <typename A>
struct Contributor {
  int64_t offset;
  Weight<A> weight;
};

// A bin of `dy` and a pixel of `x` have `channels` values. Those of `dx` are padded to vectors.
template <Pass kPass, typename S>
class BoxRows {
 public:
  using A = Wide<S>;

  // `contributors` has room for each row of bins.
  BoxRows(const BoxTable<A>& table, const BoxFormat& format, const S* dy, int64_t channels,
          int64_t x_row_size, Contributor<A>* contributors)
      : table_(table),
        down_(format.bins_down),
        across_(format.bins_across),
        dy_(dy),
        channels_(channels),
        x_row_size_(x_row_size),
        contributors_(contributors) {}

  // `x` and `dx` are at the start of row `y`.
  __attribute__((noinline)) void Add(int64_t y, const S* x, A* dx) {
    for (auto rows = FindContributors(y); !rows.empty();) {
      const int count = NextShare(rows.size(), kMostRows);
      WithConstant<kMostRows>(count, [&](auto constant) JAX_OPS_INLINE_LAMBDA {
        AddBins<constant()>(rows.data(), x, dx);
      });
      rows = rows.subspan(count);
    }
  }

  EdgeSums Finish() {
    SetSumsAside();
    return totals_;
  }

 private:
  using V = Vec<A>;

  static constexpr bool kMap = GivesMapGradient(kPass), kBox = GivesBoxGradient(kPass);
  // So many bins and pixels go through the channels together, with their weights in registers.
  // Each pair of counts is a loop of its own, which float64 would not repay.
  static constexpr int kMostRows = sizeof(S) < 8 ? 3 : 1, kMostPixels = sizeof(S) < 8 ? 5 : 2;

  // A partial vector of 16-bit values takes too much code to repeat in every loop.
  static __attribute__((noinline)) V ReadSome(const S* from, int count) {
    return Load(from, count);
  }
  static JAX_OPS_INLINE V Read(const S* from, AllLanes) { return Load(from); }
  static JAX_OPS_INLINE V Read(const S* from, int count) {
    return sizeof(S) == 2 ? ReadSome(from, count) : Load(from, count);
  }

  // It leaves no small remainder.
  static int NextShare(int64_t left, int most) {
    return left <= most ? left : std::min<int64_t>(most, (left + 1) / 2);
  }

  std::span<const Contributor<A>> FindContributors(int64_t y) const {
    const std::span<const Span<A>> all(table_.rows, down_);
    size_t count = 0;
    auto rows =
        std::ranges::partition_point(all, [y](const Span<A>& own) { return own.end() <= y; });
    for (; rows != all.end() && rows->first <= y; ++rows) {
      if (y >= rows->end()) continue;  // Rounding can leave the edges of a tiny box out of order.
      const int64_t row = table_.box.y.InResult(rows - all.begin(), down_);
      contributors_[count++] = {row * across_ * channels_, rows->weights[y - rows->first]};
    }
    return {contributors_, count};
  }

  template <int kRows>
  JAX_OPS_INLINE void AddBins(const Contributor<A>* rows, const S* x, A* dx) {
    const int64_t pitch = RoundUp(channels_, kLanes<A>);
    for (int64_t bin = 0; bin < across_; ++bin) {
      const S* dy = dy_ + table_.box.x.InResult(bin, across_) * channels_;
      const Span<A> columns = table_.columns[bin];
      for (int64_t done = 0, count; done < columns.count; done += count) {
        count = NextShare(columns.count - done, kMostPixels);
        const int64_t first = columns.first + done;
        WithConstant<kMostPixels>(count, [&](auto constant) JAX_OPS_INLINE_LAMBDA {
          AddPixels<kRows, constant()>(rows, columns.weights + done, dy,
                                       x + kBox * first * channels_, dx + kMap * first * pitch);
        });
        if (done / kTileSide != (done + count) / kTileSide) SetSumsAside();
      }
    }
  }

  template <int kRows, int kPixels>
  JAX_OPS_INLINE void AddPixels(const Contributor<A>* rows, const Weight<A>* columns, const S* dy,
                                const S* x, A* dx) {
    const int64_t channels = channels_, pitch = RoundUp(channels, kLanes<A>);
    const S* bins[kRows];
    V down[kRows], across[kPixels];
    // The products of the cotangent with the map, for each row of bins and for each pixel.
    [[maybe_unused]] V of_row[kRows] = {}, of_pixel[kPixels] = {};
    Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
      bins[r] = dy + rows[r].offset, down[r] = Splat(rows[r].weight.value);
    });
    Unroll<kPixels>([&](auto p) JAX_OPS_INLINE_LAMBDA { across[p] = Splat(columns[p].value); });
    ForVectors<A>(channels, [&](int64_t channel, auto lanes) JAX_OPS_INLINE_LAMBDA {
      V cotangents[kRows], blended = {};
      [[maybe_unused]] V pooled = {};
      Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
        cotangents[r] = Read(bins[r] + channel, lanes);
        blended = r == 0 ? down[r] * cotangents[r] : Fma(down[r], cotangents[r], blended);
      });
      // The next bin, and about two pixels of the next row for each bin of this one.
      Prefetch(bins[kRows - 1] + channel, channels * sizeof(S));
      if (kBox) Prefetch(x + 2 * channel, x_row_size_ * sizeof(S));
      Unroll<kBox * kPixels>([&](auto p) JAX_OPS_INLINE_LAMBDA {
        const V own = Read(x + p * channels + channel, lanes);
        pooled = p == 0 ? across[p] * own : Fma(across[p], own, pooled);
        of_pixel[p] = Fma(blended, own, of_pixel[p]);
      });
      Unroll<kBox * kRows>(
          [&](auto r) JAX_OPS_INLINE_LAMBDA { of_row[r] = Fma(pooled, cotangents[r], of_row[r]); });
      Unroll<kMap * kPixels>([&](auto p) JAX_OPS_INLINE_LAMBDA {
        A* own = dx + p * pitch + channel;
        Store(own, Fma(across[p], blended, Load(own)));
      });
    });
    if constexpr (kBox) {
      AddSlopes(
          of_pixel, [&](int p) JAX_OPS_INLINE_LAMBDA { return columns[p]; }, sums_[0], sums_[2]);
      AddSlopes(
          of_row, [&](int r) JAX_OPS_INLINE_LAMBDA { return rows[r].weight; }, sums_[1], sums_[3]);
    }
  }

  template <int kCount>
  static JAX_OPS_INLINE void AddSlopes(const V (&products)[kCount], auto weight, V& by_low,
                                       V& by_high) {
    V low = {}, high = {};
    Unroll<kCount>([&](auto index) JAX_OPS_INLINE_LAMBDA {
      low = Fma(Splat(weight(index).by_low), products[index], low);
      high = Fma(Splat(weight(index).by_high), products[index], high);
    });
    by_low += low, by_high += high;
  }

  JAX_OPS_INLINE void SetSumsAside() {
    for (int edge = 0; kBox && edge < 4; ++edge)
      totals_[edge] += Sum(std::exchange(sums_[edge], V{}));
  }

  const BoxTable<A>& table_;
  const int64_t down_, across_;
  const S* const dy_;
  const int64_t channels_, x_row_size_;
  Contributor<A>* const contributors_;
  V sums_[4] = {};
  EdgeSums totals_ = {};
};

}  // namespace jax_ops::prroi
