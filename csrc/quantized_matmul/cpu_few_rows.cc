// Few rows times packed weights. Codes go from memory to registers, and are never stored as floats.
#include <cmath>

#include "common/cpu/scratch.h"
#include "quantized_matmul/cpu_passes.h"
#include "quantized_matmul/cpu_weights.h"

namespace jax_ops::quantized_matmul {
namespace {

// A strip of columns is whole panels, and so is read in whole cache lines.
constexpr int kVectors = std::max(2, kPanelColumns / kLanes<float>);
constexpr int kStripColumns = kVectors * kLanes<float>;
// The sums of so many rows fill half the registers.
constexpr int kMostRows = kRegisters / 2 / kVectors;
constexpr int kMostTiles = 4;
// Independent sums that keep the multipliers busy.
constexpr int kSumsInFlight = 8;

constexpr int64_t kBytesAhead = 2048;
constexpr int kTasksForEachWorker = 3;
// In nanoseconds. A model's products follow each other so closely that the pool is still awake.
constexpr double kCostOfAThread = 2500;

using Strip = Columns<float>[kVectors];

// `x` has the rows' slots, word by word, and `y` gets a row of the strip after another.
template <int kBits, int kRows>
void MultiplyStrip(const Problem& p, const Strip& strip, int64_t bytes_ahead, const float* x,
                   float* y) {
  constexpr int kCodes = 32 / kBits;
  constexpr int kChains = std::max(1, kSumsInFlight / (kRows * kVectors));
  const int64_t words = p.words, words_per_block = p.words_per_block;
  std::fill_n(y, kRows * kStripColumns, 0);
  for (int64_t block = 0, word = 0; word < words; ++block) {
    Vec<float> sums[kChains][kRows][kVectors] = {};
    for (const int64_t end = std::min(word + words_per_block, words); word < end; ++word) {
      Words<float> packed[kVectors];
      Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
        if (v * kLanes<float> % kPanelColumns == 0) {
          Prefetch(strip[v].words + word * kPanelColumns, bytes_ahead);
        }
        packed[v] = strip[v].Word(word);
      });
      Unroll<kCodes>([&](auto place) JAX_OPS_INLINE_LAMBDA {
        Vec<float> codes[kVectors];
        Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
          codes[v] = Decode<float, kBits, decltype(place)::value>(packed[v]);
        });
        Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
          const Vec<float> input = Splat(x[r * kCodes + place]);
          Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
            Vec<float>& sum = sums[place % kChains][r][v];
            sum = Fma(input, codes[v], sum);
          });
        });
      });
      x += kRows * kCodes;
    }
    Unroll<kVectors>([&](auto v) JAX_OPS_INLINE_LAMBDA {
      Prefetch(strip[v].steps + block * kPanelColumns, kBytesAhead);
      const Vec<float> step = strip[v].Step(block);
      Unroll<kRows>([&](auto r) JAX_OPS_INLINE_LAMBDA {
        Vec<float> sum = sums[0][r][v];
        Unroll<kChains - 1>([&](auto c) JAX_OPS_INLINE_LAMBDA { sum += sums[c + 1][r][v]; });
        float* total = y + r * kStripColumns + v * kLanes<float>;
        Store(total, Fma(step, sum, Load(total)));
      });
    });
  }
}

// The rows are cut into tiles of about one height.
struct Tiles {
  int rows, height;
  explicit Tiles(int all) : rows(all), height(CeilDiv(all, CeilDiv(all, kMostRows))) {}
  int HeightAt(int top) const { return std::min(height, rows - top); }
};

// Lays each tile's slots out word by word. `line` has room for one row's.
template <int kBits, typename T>
void Interleave(const Problem& p, const T* x, Tiles tiles, float* line, float* to) {
  constexpr int kCodes = 32 / kBits;
  for (int row = 0; row < tiles.rows; ++row) {
    const int top = row / tiles.height * tiles.height, height = tiles.HeightAt(top);
    float* own = to + top * p.slots() + (row - top) * kCodes;
    ReadSlots(p, x + row * p.rows.stride[kX], 0, p.slots(), height == 1 ? own : line);
    for (int64_t word = 0; height > 1 && word < p.words; ++word) {
      __builtin_memcpy(own + word * height * kCodes, line + word * kCodes, kCodes * sizeof(float));
    }
  }
}

// Gives all the rows of the strip that starts at `column`.
template <int kBits>
void MultiplyTiles(const Problem& p, const Offsets<kBuffers>& member, int64_t column, Tiles tiles,
                   const float* x, float* y) {
  Strip strip;
  for (int v = 0; v < kVectors; ++v) {
    // Beyond the last panel, a vector repeats work that is then dropped.
    strip[v] = {p, member, std::min(column + v * kLanes<float>, p.columns() - kLanes<float>)};
  }
  // Where a strip has several panels, each reads ahead into its own place in the next strip.
  constexpr int kPanels = kStripColumns / kPanelColumns;
  const int64_t to_next_strip = kPanels * p.panels.stride[kWords] * sizeof(uint32_t);
  const int64_t bytes_ahead = kPanels > 1 ? to_next_strip : kBytesAhead;
  for (int top = 0; top < tiles.rows; top += tiles.height) {
    WithConstant<kMostRows>(tiles.HeightAt(top), [&](auto rows) JAX_OPS_INLINE_LAMBDA {
      MultiplyStrip<kBits, rows()>(p, strip, bytes_ahead, x + top * p.slots(),
                                   y + top * kStripColumns);
    });
  }
}

template <int kBits, typename T>
void Multiply(const Problem& p, Workers& workers) {
  const Tiles tiles(p.rows.extent);
  const int64_t strips = CeilDiv(p.columns(), kStripColumns);
  const int64_t all = p.members.size() * strips;
  // A task reads ahead into its next strip, so it should have many.
  const int64_t tasks = std::min<int64_t>(all, kTasksForEachWorker * workers.count());
  const double cost = all * p.slots() * kVectors * (0.16 * kBits + 0.2 * tiles.rows);
  WorkerScratch<float> inputs(workers);
  std::vector<int64_t> member_in_scratch(workers.count(), -1);
  const auto multiply = [&](int64_t task, int worker) {
    float* const line = inputs.Reserve(worker, (tiles.rows + 1) * p.slots());
    float* const x = line + p.slots();
    for (int64_t index = all * task / tasks; index < all * (task + 1) / tasks; ++index) {
      const auto member = p.members[index / strips];
      if (std::exchange(member_in_scratch[worker], index / strips) != index / strips) {
        Interleave<kBits>(p, static_cast<const T*>(p.x) + member[kX], tiles, line, x);
      }
      const int64_t column = index % strips * kStripColumns;
      alignas(kVectorBytes) float sums[kMostTiles * kMostRows][kStripColumns];
      MultiplyTiles<kBits>(p, member, column, tiles, x, &sums[0][0]);
      T* const y = static_cast<T*>(p.y) + member[kY] + column;
      const int64_t width = std::min<int64_t>(kStripColumns, p.columns() - column);
      for (int row = 0; row < tiles.rows; ++row) {
        Convert(sums[row], y + row * p.rows.stride[kY], width);
      }
    }
  };
  // Each thread adds to the caller's time and divides the rest, so the root gives the least sum.
  workers.ForEachOn(std::sqrt(cost / kCostOfAThread), tasks, multiply);
}

}  // namespace

bool HasFewRows(const Problem& p) {
  return p.dtype != DType::kFloat64 && p.rows.extent <= kMostTiles * kMostRows;
}

void MultiplyFewRows(const Problem& p, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() {
    if constexpr (std::is_same_v<Wide<T>, float>) {
      WithBits(p.bits, [&]<int kBits>() { Multiply<kBits, T>(p, workers); });
    }
  });
}

}  // namespace jax_ops::quantized_matmul
