// Many rows times packed weights, or times their transpose. A piece of the weights is unpacked into
// the cache once, and then meets all the rows in the register tile.
#include "common/cpu/scratch.h"
#include "common/cpu/tile.h"
#include "common/cpu/transpose.h"
#include "quantized_matmul/cpu_passes.h"
#include "quantized_matmul/cpu_weights.h"

namespace jax_ops::quantized_matmul {
namespace {

// The terms of each sum that one piece holds.
constexpr int kDepth = 256;
// The rows of a copy of the left operand are so far apart, which spreads them over the cache's
// sets.
constexpr int kLeftStride = kDepth + 16;
// A task's sums, and its rows at one depth, stay in L2.
constexpr int64_t kMostTaskRows = 288, kMostTaskColumns = 384;

// Writes the weights of some slots, which make whole words, a row of `to` for each.
template <typename A, int kBits>
void UnpackColumns(const Problem& p, const Columns<A>& columns, int64_t first, int64_t slots, A* to,
                   int64_t stride) {
  constexpr int kCodes = 32 / kBits;
  const int64_t end = (first + slots) / kCodes, words_per_block = p.words_per_block;
  // The next piece lies in other panels, where the processor would not look by itself.
  constexpr int kPanelsAhead = CeilDiv(kPanel<A>, kPanelColumns);
  const int64_t words_ahead = kPanelsAhead * p.panels.stride[kWords] * sizeof(uint32_t);
  const int64_t steps_ahead = kPanelsAhead * p.panels.stride[kSteps] * sizeof(float);
  for (int64_t word = first / kCodes, block = word / words_per_block; word < end; ++block) {
    PrefetchToL2(columns.steps + block * kPanelColumns, steps_ahead);
    const Vec<A> step = columns.Step(block);
    for (const int64_t stop = std::min((block + 1) * words_per_block, end); word < stop; ++word) {
      PrefetchToL2(columns.words + word * kPanelColumns, words_ahead);
      const Words<A> packed = columns.Word(word);
      Unroll<kCodes>([&](auto place) JAX_OPS_INLINE_LAMBDA {
        Store(to, step * Decode<A, kBits, decltype(place)::value>(packed));
        to += stride;
      });
    }
  }
}

template <typename A>
void Unpack(const Problem& p, const Offsets<kBuffers>& member, int64_t first_slot, int64_t slots,
            int64_t first_column, int64_t columns, A* to, int64_t stride) {
  WithBits(p.bits, [&]<int kBits>() {
    for (int64_t at = 0; at < columns; at += kLanes<A>) {
      UnpackColumns<A, kBits>(p, {p, member, first_column + at}, first_slot, slots, to + at,
                              stride);
    }
  });
}

// Adds `left` times `right` to a panel of sums, or starts them.
template <typename A>
void AddProducts(const A* left, const A* right, int64_t rows, int64_t depth, int width, bool starts,
                 A* sums) {
  for (int64_t top = 0, height = 0; top < rows; top += height) {
    height = NextTileRows(rows - top);
    const A* const from = left + top * kLeftStride;
    A* const to = sums + top * kPanel<A>;
    const auto multiply = [&](auto tile_rows, auto vectors) JAX_OPS_INLINE_LAMBDA {
      MultiplyTile<tile_rows(), vectors(), A>(
          depth,
          [&](auto r, int64_t at) JAX_OPS_INLINE_LAMBDA { return from[r * kLeftStride + at]; },
          [&](int64_t at) JAX_OPS_INLINE_LAMBDA { return right + at * kPanel<A>; },
          [&](auto r, const auto& products) JAX_OPS_INLINE_LAMBDA {
            Unroll<decltype(vectors)::value>([&](auto v) JAX_OPS_INLINE_LAMBDA {
              A* const sum = to + r * kPanel<A> + v * kLanes<A>;
              Store(sum, starts ? products[v] : products[v] + Load(sum));
            });
          });
    };
    // A narrow panel has only one tile of its own, to keep the code small.
    constexpr int kHalf = kTileVectors / 2;
    WithConstant<kTileRows>(height, [&](auto tile_rows) JAX_OPS_INLINE_LAMBDA {
      if (width <= kHalf * kLanes<A>)
        return multiply(tile_rows, std::integral_constant<int, kHalf>());
      multiply(tile_rows, std::integral_constant<int, kTileVectors>());
    });
  }
}

// The two passes say how to read the operands of `left @ right`, and how to write its result.
template <typename T>
struct Forward {
  using A = Wide<T>;
  const Problem& p;
  Offsets<kBuffers> member;

  static int64_t Depth(const Problem& p) { return p.slots(); }
  static int64_t Width(const Problem& p) { return p.columns(); }

  void ReadLeft(int64_t row, int64_t first, int64_t depth, A* to) const {
    const T* x = static_cast<const T*>(p.x) + member[kX] + row * p.rows.stride[kX];
    ReadSlots(p, x, first, depth, to);
  }
  void ReadRight(int64_t first, int64_t depth, int64_t column, int width, A* to) const {
    Unpack(p, member, first, depth, column, width, to, kPanel<A>);
  }
  void Write(int64_t row, int64_t column, int width, const A* sums) const {
    Convert(sums, static_cast<T*>(p.y) + member[kY] + row * p.rows.stride[kY] + column, width);
  }
};

template <typename T>
struct Backward {
  using A = Wide<T>;
  const Problem& p;
  Offsets<kBuffers> member;

  static int64_t Depth(const Problem& p) { return p.columns(); }
  static int64_t Width(const Problem& p) { return p.slots(); }

  void ReadLeft(int64_t row, int64_t first, int64_t depth, A* to) const {
    Convert(static_cast<const T*>(p.y) + member[kY] + row * p.rows.stride[kY] + first, to, depth);
  }
  void ReadRight(int64_t first, int64_t depth, int64_t slot, int width, A* to) const {
    // A panel of sums may be narrower than a word.
    const int64_t skipped = slot % p.codes_per_word();
    const int64_t slots = RoundUp(skipped + width, p.codes_per_word());
    alignas(kVectorBytes) A turned[std::max(kPanel<A>, 16) * kPanelColumns];
    for (int64_t at = 0; at < depth; at += kPanelColumns) {
      Unpack(p, member, slot - skipped, slots, first + at, kPanelColumns, turned, kPanelColumns);
      Transpose(turned + skipped * kPanelColumns, kPanelColumns, to + at * kPanel<A>, kPanel<A>,
                width, kPanelColumns);
    }
  }
  void Write(int64_t row, int64_t slot, int width, const A* sums) const {
    T* const dx = static_cast<T*>(p.x) + member[kX] + row * p.rows.stride[kX];
    ForRuns(p, slot, width, [&](int64_t offset, int64_t feature, int64_t count) {
      Convert(sums + offset, dx + feature, count);
    });
  }
};

struct Range {
  int64_t begin, size;
};

// One of `parts` nearly equal parts, which start at multiples of `grain`.
Range PartOf(int64_t size, int64_t grain, int64_t parts, int64_t part) {
  const int64_t grains = CeilDiv(size, grain), begin = grains * part / parts * grain;
  return {begin, std::min(size, grains * (part + 1) / parts * grain) - begin};
}

template <typename Pass, typename A>
void RunTask(const Pass& pass, Range rows, Range columns, A* right, A* left, A* sums) {
  const int64_t all_terms = Pass::Depth(pass.p);
  for (int64_t first = 0; first < all_terms; first += kDepth) {
    const int64_t depth = std::min<int64_t>(kDepth, all_terms - first);
    for (int64_t row = 0; row < rows.size; ++row) {
      pass.ReadLeft(rows.begin + row, first, depth, left + row * kLeftStride);
    }
    for (int64_t at = 0; at < columns.size; at += kPanel<A>) {
      const int width = PanelWidth<A>(at, columns.size);
      A* const panel = sums + at * rows.size;
      if (width < kPanel<A>) std::fill_n(right, depth * kPanel<A>, 0);
      pass.ReadRight(first, depth, columns.begin + at, width, right);
      AddProducts(left, right, rows.size, depth, width, first == 0, panel);
      for (int64_t row = 0; first + depth == all_terms && row < rows.size; ++row) {
        pass.Write(rows.begin + row, columns.begin + at, width, panel + row * kPanel<A>);
      }
    }
  }
}

// Every sum has one order however the work is cut, so the cut may follow the number of threads.
template <typename Pass>
void Multiply(const Problem& p, Workers& workers) {
  using A = typename Pass::A;
  const int64_t rows = p.rows.extent, width = Pass::Width(p), members = p.members.size();
  const int64_t panels = CeilDiv(width, kPanel<A>);
  int64_t down = CeilDiv(rows, kMostTaskRows), across = CeilDiv(width, kMostTaskColumns);
  while (members * down * across % workers.count() && across < panels) ++across;
  while (members * down * across < workers.count() && 4 * kTileRows * down < rows) ++down;
  const int64_t most_rows = CeilDiv(CeilDiv(rows, kTileRows), down) * kTileRows;
  const int64_t most_sums = most_rows * CeilDiv(panels, across) * kPanel<A>;
  const double cost = 0.13 * members * (rows + 8) * Pass::Depth(p) * width / kLanes<A>;
  WorkerScratch<A> scratch(workers);
  workers.ForEach(members * down * across, cost, [&](int64_t task, int worker) {
    A* const right =
        scratch.Reserve(worker, kDepth * kPanel<A> + most_rows * kLeftStride + most_sums);
    A* const left = right + kDepth * kPanel<A>;
    RunTask(Pass{p, p.members[task / across / down]},
            PartOf(rows, kTileRows, down, task / across % down),
            PartOf(width, kPanel<A>, across, task % across), right, left,
            left + most_rows * kLeftStride);
  });
}

}  // namespace

void MultiplyManyRows(const Problem& p, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() { Multiply<Forward<T>>(p, workers); });
}

void MultiplyByTranspose(const Problem& p, Workers& workers) {
  WithFloatType(p.dtype, [&]<typename T>() { Multiply<Backward<T>>(p, workers); });
}

}  // namespace jax_ops::quantized_matmul
