// Few rows times packed weights on CUDA, where reading the weights is the limit.
//
// A block takes one panel. Four threads share a row of its words, 16 bytes each, so the block reads
// 4 KB in a row at a time.
#include "common/cuda/sums.cuh"
#include "quantized_matmul/problem.h"

namespace jax_ops::quantized_matmul {
namespace {

constexpr int kOwnColumns = 4, kThreadsAcross = kPanelColumns / kOwnColumns;
constexpr int kThreadsDown = kThreads / kThreadsAcross;
constexpr int kMostRows = 4;

// For each code in half a word. An instruction has room for one constant, so these take registers.
template <int kBits>
struct Masks {
  uint32_t at[16 / kBits];
};

// Cards convert integers slowly. So the code goes into the mantissa of a float whose bit there is
// worth 1, with its sign bit flipped, and an exact subtraction leaves its value.
template <int kBits>
JAX_OPS_DEVICE float Decode(uint32_t word, Masks<kBits> masks, int place) {
  const int shift = place * kBits % 16;
  const uint32_t half = place * kBits < 16 ? word : word >> 16;
  const uint32_t exponent = (127 + 23 - shift) << 23, sign = 1 << (kBits - 1);
  const uint32_t bits = (half & masks.at[shift / kBits]) ^ (exponent | sign << shift);
  float biased;
  memcpy(&biased, &bits, sizeof(biased));
  return biased - float((1 << (23 - shift)) + sign);
}

template <typename T, int kRows>
using Sums = Packet<Wide<T>, kRows * kOwnColumns>;
using OwnWords = Packet<uint32_t, kOwnColumns>;

// Adds the products of one word in each column. `x` is at its first feature, and has `count` of
// them.
template <typename T, int kBits, int kRows, bool kAligned>
JAX_OPS_DEVICE void AddWord(OwnWords words, Masks<kBits> masks, Packet<float> steps, const T* x,
                            int64_t row_stride, int rows, int count, Sums<T, kRows>& totals) {
  using A = Wide<T>;
  constexpr int kCodes = 32 / kBits, kAtOnce = Least(kCodes, kPacket<T>);
  Sums<T, kRows> sums = {};
  JAX_OPS_UNROLL
  for (int first = 0; first < kCodes; first += kAtOnce) {
    Packet<A, kAtOnce> inputs[kRows];
    JAX_OPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      // A row beyond the last repeats it, and is dropped later.
      const T* from = x + Least(row, rows - 1) * row_stride + first;
      const auto part = PartOf<kAligned, kAtOnce>(first, kAligned ? kCodes : count);
      inputs[row] = WidenAll(LoadPacket<T, kAtOnce>(from, part));
    }
    JAX_OPS_UNROLL
    for (int at = 0; at < kAtOnce; ++at) {
      JAX_OPS_UNROLL
      for (int column = 0; column < kOwnColumns; ++column) {
        const A code = Decode<kBits>(words.at[column], masks, first + at);
        JAX_OPS_UNROLL
        for (int row = 0; row < kRows; ++row) {
          A& sum = sums.at[row * kOwnColumns + column];
          sum = Fma(inputs[row].at[at], code, sum);
        }
      }
    }
  }
  JAX_OPS_UNROLL
  for (int index = 0; index < kRows * kOwnColumns; ++index) {
    totals.at[index] = Fma(A{steps.at[index % kOwnColumns]}, sums.at[index], totals.at[index]);
  }
}

// With kAligned, every word is full, and its features can be loaded in whole packets.
template <typename T, int kBits, int kRows, bool kAligned>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    MultiplyPanels(const __grid_constant__ Problem p) {
  constexpr int kCodes = 32 / kBits;
  const int64_t tiles = CeilDiv(p.rows.extent, kRows), panels = p.panels.extent;
  const int words = p.words, block_size = p.block_size, features = p.features;
  const int column = ThreadIndex() % kThreadsAcross * kOwnColumns;
  const int first_word = ThreadIndex() / kThreadsAcross;
  // Made from kBits, they would become constants again.
  Masks<kBits> masks;
  JAX_OPS_UNROLL
  for (int place = 0; place < 16 / kBits; ++place) {
    masks.at[place] = ((1u << p.bits) - 1) << place * kBits;
  }
  // The tiles of one panel are neighbours, so that all but the first find it in L2.
  for (int64_t task = BlockIndex(); task < p.members.size() * panels * tiles; task += GridSize()) {
    const int64_t top = task % tiles * kRows, panel = task / tiles % panels;
    const auto member = p.members[task / tiles / panels];
    const uint32_t* codes = p.codes + member[kWords] + panel * p.panels.stride[kWords] + column;
    const float* steps = p.steps + member[kSteps] + panel * p.panels.stride[kSteps] + column;
    const T* x = static_cast<const T*>(p.x) + member[kX] + top * p.rows.stride[kX];
    const int rows = Least(p.rows.extent - top, kRows);
    const auto load = [&](int word) {
      return LoadPacket(codes + word * kPanelColumns, Whole{word < words});
    };
    Sums<T, kRows> totals = {};
    // Two loads stay in flight while a word is multiplied.
    OwnWords next = load(first_word), after_next = load(first_word + kThreadsDown);
    CursorOf<int> at(first_word, kThreadsDown, int(p.words_per_block));
    for (int word = first_word; word < words; word += kThreadsDown, at.Advance()) {
      const OwnWords own = next;
      next = after_next;
      after_next = load(word + 2 * kThreadsDown);
      const int within = at.column * kCodes, feature = at.row * block_size + within;
      AddWord<T, kBits, kRows, kAligned>(
          own, masks, LoadAligned<Packet<float>>(steps + at.row * kPanelColumns), x + feature,
          p.rows.stride[kX], rows, Least(block_size - within, features - feature), totals);
    }
    totals = ColumnSum(totals, kThreadsAcross);
    if (ThreadIndex() >= kThreadsAcross) continue;
    T* y = static_cast<T*>(p.y) + member[kY] + panel * kPanelColumns + column;
    JAX_OPS_UNROLL
    for (int index = 0; index < kRows * kOwnColumns; ++index) {
      const int row = index / kOwnColumns;
      if (row >= rows) continue;
      y[(top + row) * p.rows.stride[kY] + index % kOwnColumns] = Narrow<T>(totals.at[index]);
    }
  }
}

template <typename T, int kBits, int kRows, bool kAligned>
void LaunchTiles(const Problem& p, Stream& stream) {
  const int64_t tasks = p.members.size() * p.panels.extent * CeilDiv(p.rows.extent, kRows);
  const Grid grid{tasks, kThreads, kThreads * sizeof(Sums<T, kRows>)};
  Launch<MultiplyPanels<T, kBits, kRows, kAligned>>(stream, grid, p);
}

void Run(Call& call, Stream& stream) {
  const Problem p = ParseForward(call);
  Require(p.slots() < 1 << 28, "on CUDA, there must be fewer than 2^28 features");
  const bool has_full_words =
      p.features % p.codes_per_word() == 0 && p.block_size % p.codes_per_word() == 0;
  WithFloatType(p.dtype, [&]<typename T>() {
    WithBits(p.bits, [&]<int kBits>() {
      if (!has_full_words || !IsAligned(p.x)) return LaunchTiles<T, kBits, 1, false>(p, stream);
      // Several rows of float64 would not fit the registers.
      if constexpr (!std::is_same_v<T, double>) {
        if (p.rows.extent > 1) return LaunchTiles<T, kBits, kMostRows, true>(p, stream);
      }
      LaunchTiles<T, kBits, 1, true>(p, stream);
    });
  });
}

const Registration<Stream> forward("quantized_matmul_forward", Run);

}  // namespace
}  // namespace jax_ops::quantized_matmul
