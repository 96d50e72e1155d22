// A masked batch norm on the CPU, vectorised over channels. A task takes a chunk of rows, a band at
// a time, so that a vector of channels keeps its constants and its sums in registers.
#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "common/cpu/streaming.h"
#include "common/registry.h"
// After the vectors' Fma, which it uses.
#include "batch_norm/problem.h"

namespace jax_ops::batch_norm {
namespace {

// A float32 sum has at most 8 terms in a band, and 64 bands. The chunks are added in float64.
constexpr int kBandRows = 8, kChunkRows = 512;
constexpr int kPrefetchBytes = 2048;

template <typename T, Pass kPass>
struct Sweep {
  using A = Wide<T>;

  const Problem p;  // A copy, which the stores cannot be suspected of changing.
  Offsets<kBuffers> member;
  bool streams;

  // `sums` has two rows of `pitch` elements.
  void Chunk(int64_t top, int64_t bottom, A* sums, int64_t pitch) const {
    const bool* mask = p.At<bool>(kMask, member);
    for (; top < bottom; top += kBandRows) {
      int64_t starts[kBandRows];
      int count = 0;
      for (int64_t row = top; row < std::min(top + kBandRows, bottom); ++row) {
        if (mask[row]) {
          starts[count++] = row * p.channels;
        } else if (!IsSum(kPass)) {
          Clear(row * p.channels);
        }
      }
      if (IsSum(kPass) || !streams) {
        Band(starts, count, sums, pitch);
      } else {
        for (int index = 0; index < count; ++index) StreamRow(starts[index]);
      }
    }
  }

  void Clear(int64_t start) const {
    std::fill_n(p.At<T>(kOut, member) + start, p.channels, T{});
    if (kPass == Pass::kBackward && p.has_residual) {
      std::fill_n(p.At<T>(kResidualGradient, member) + start, p.channels, T{});
    }
  }

  // A streamed line must be filled in one go, so here the constants are loaded again for each row.
  JAX_OPS_INLINE void StreamRow(int64_t start) const {
    const T *x = p.At<T>(kX, member), *dy = p.At<T>(kDy, member), *extra = p.At<T>(kExtra, member);
    const Output<T> out(p.At<T>(kOut, member) + start, true);
    const Output<T> second_out(p.At<T>(kResidualGradient, member) + start, true);
    for (int64_t c = 0; c < p.channels; c += kLanes<A>) {
      const auto channel = p.ReadChannel<kPass, A>(
          member, [&](const A* vector) JAX_OPS_INLINE_LAMBDA { return Load(vector + c); });
      const auto read = [&](const T* array, bool present) JAX_OPS_INLINE_LAMBDA {
        return present ? LoadInOrder(array + start + c, AllLanes()) : Vec<A>{};
      };
      const auto [first, second] = Compute<kPass>(channel, read(x, true), read(dy, TakesDy(kPass)),
                                                  read(extra, p.has_extra), p.relu);
      out.Put(c, first);
      if (kPass == Pass::kBackward && p.has_residual) second_out.Put(c, second);
    }
  }

  JAX_OPS_INLINE void Band(const int64_t* starts, int count, A* sums, int64_t pitch) const {
    const T *x = p.At<T>(kX, member), *dy = p.At<T>(kDy, member), *extra = p.At<T>(kExtra, member);
    T *out = p.At<T>(kOut, member), *second_out = p.At<T>(kResidualGradient, member);
    const bool relu = p.relu, has_extra = p.has_extra, has_residual = p.has_residual;
    const int64_t ahead = std::max<int64_t>(kPrefetchBytes, kBandRows * p.channels * sizeof(T));
    ForVectors<A>(p.channels, [&](int64_t left, auto lanes) JAX_OPS_INLINE_LAMBDA {
      const auto channel = p.ReadChannel<kPass, A>(
          member,
          [&](const A* vector) JAX_OPS_INLINE_LAMBDA { return Load(vector + left, lanes); });
      Pair<Vec<A>> total = {};
      for (int index = 0; index < count; ++index) {
        const int64_t at = starts[index] + left;
        // The band is read down its columns, but a later one is fetched in the order of memory.
        const int64_t in_order = starts[0] + left * kBandRows + index * kLanes<A>;
        const auto read = [&](const T* array, bool present) JAX_OPS_INLINE_LAMBDA {
          if (!present) return Vec<A>{};
          Prefetch(array + in_order, ahead);
          return Load(array + at, lanes);
        };
        const auto [first, second] = Compute<kPass>(
            channel, read(x, true), read(dy, TakesDy(kPass)), read(extra, has_extra), relu);
        if constexpr (IsSum(kPass)) {
          total = {total.first + first, total.second + second};
        } else {
          Store(out + at, first, lanes);
          if (kPass == Pass::kBackward && has_residual) Store(second_out + at, second, lanes);
        }
      }
      if constexpr (IsSum(kPass)) {
        Store(sums + left, Load(sums + left) + total.first);
        Store(sums + pitch + left, Load(sums + pitch + left) + total.second);
      }
    });
  }
};

template <typename A>
void AddChunks(const Problem& p, const A* partials, int64_t chunks, int64_t pitch) {
  std::vector<double> totals(2 * pitch);
  for (int64_t index = 0; index < p.members.size(); ++index) {
    std::ranges::fill(totals, 0);
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (double& total : totals) total += *partials++;
    }
    A* const sums = p.At<A>(kOut, p.members[index]);
    std::copy_n(totals.begin(), p.channels, sums);
    std::copy_n(totals.begin() + pitch, p.channels, sums + p.channels);
  }
}

template <typename T, Pass kPass>
void RunPass(const Problem& p, Workers& workers) {
  using A = Wide<T>;
  if (p.rows == 0) {
    if (IsSum(kPass)) std::fill_n(static_cast<A*>(p.data[kOut]), p.out_size, 0);
    return;
  }
  const int64_t chunks = CeilDiv(p.rows, kChunkRows), tasks = p.members.size() * chunks;
  const int64_t pitch = IsSum(kPass) ? RoundUp(p.channels, kLanes<A>) : 0;
  const Scratch<A> partials(tasks * 2 * pitch);
  const double cost = 20 + std::min<int64_t>(p.rows, kChunkRows) * (1 + 0.2 * p.channels);
  const int64_t bytes = p.members.size() * p.rows * p.channels * sizeof(T);
  // The cache is better spent on the inputs, which are read again, than on the result.
  const bool streams = kCanStream && p.channels * sizeof(T) % 64 == 0 && OutgrowsCache(2 * bytes);
  workers.ForRanges(tasks, cost, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) {
      A* const sums = partials.data() + task * 2 * pitch;
      std::fill_n(sums, 2 * pitch, 0);
      const int64_t top = task % chunks * kChunkRows;
      const Sweep<T, kPass> sweep = {p, p.members[task / chunks], streams};
      sweep.Chunk(top, std::min(top + kChunkRows, p.rows), sums, pitch);
    }
  });
  if (IsSum(kPass)) AddChunks(p, partials.data(), chunks, pitch);
}

template <Pass kPass>
void Run(Call& call, Workers& workers) {
  const Problem p = Parse(call, kPass);
  WithFloatType(p.dtype, [&]<typename T>() { RunPass<T, kPass>(p, workers); });
}

const Registration<Workers> moments("batch_norm_moments", Run<Pass::kMoments>);
const Registration<Workers> forward("batch_norm_forward", Run<Pass::kForward>);
const Registration<Workers> sums("batch_norm_gradient_sums", Run<Pass::kGradientSums>);
const Registration<Workers> backward("batch_norm_backward", Run<Pass::kBackward>);

}  // namespace
}  // namespace jax_ops::batch_norm
