// Dropout on the CPU. The same kernel serves the backward pass.
#include <algorithm>

#include "common/cpu/streaming.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "dropout/cpu_short_runs.h"
#include "dropout/cpu_stream.h"
#include "dropout/problem.h"

namespace jax_ops::dropout {
namespace {

Stream StreamOf(const Problem& problem, const Offsets<kBuffers>& run) {
  uint32_t key[4];
  for (int word = 0; word < 4; ++word) key[word] = problem.KeyWord(run[kKey], word);
  return Stream(key);
}

// Each of these loops calls apply(offsets, start, count, draws) for stretches that cover every run.

void ForLongRuns(const Problem& problem, Workers& workers, auto apply) {
  const int64_t length = problem.run_length, size = problem.runs.size() * length;
  const uint64_t first_index = problem.FirstIndex();
  const auto process = [&](int64_t begin, int64_t end, int) {
    for (int64_t run = begin / length; run * length < end; ++run) {
      const auto offsets = problem.runs[run];
      Stream stream = StreamOf(problem, offsets);
      const int64_t stop = std::min(length, end - run * length);
      for (int64_t start = std::max<int64_t>(begin - run * length, 0); start < stop;) {
        const int count = std::min<int64_t>(Stream::kStretch, stop - start);
        apply(offsets, start, count, stream.Draw(first_index + offsets[kIndex] + start, count));
        start += count;
      }
    }
  };
  workers.ForRanges(size, 0.5 + 40.0 / length, process, Stream::kStretch);
}

// The runs as stacks of rows, where the rows of a stack are equally spaced in every buffer.
struct Stacks {
  explicit Stacks(const Problem& problem)
      : starts(problem.runs), rows(starts.PopIf([](const auto&) { return true; })) {}

  bool RowsShareDraws() const {
    return rows.extent > 1 && !rows.stride[kKey] && !rows.stride[kIndex];
  }

  Offsets<kBuffers> Advance(Offsets<kBuffers> offsets, int64_t count) const {
    for (int buffer = 0; buffer < kBuffers; ++buffer)
      offsets.of[buffer] += count * rows.stride[buffer];
    return offsets;
  }

  Batch<kBuffers> starts;
  Batch<kBuffers>::Axis rows;
};

constexpr int kPieceDraws = 2048;

// Takes a piece of several rows at a time, so that vectors stay full. `vmap` makes such runs.
void ForShortRuns(const Problem& problem, const Stacks& stacks, Workers& workers, auto apply) {
  const int64_t height = stacks.rows.extent;
  const Offsets<kBuffers> stride = stacks.rows.stride;
  const int length = problem.run_length,
            piece_rows = std::min<int64_t>(kPieceDraws / length, height);
  const int64_t pieces = CeilDiv(height, piece_rows);
  const bool is_one_stretch = stride[kX] == length && stride[kOut] == length && !stride[kRate];
  const uint64_t first_index = problem.FirstIndex();
  const auto process = [&](int64_t begin, int64_t end, int) {
    uint16_t draws[kPieceDraws + kLanes<float>] = {};  // A whole vector is read from the last.
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t top = piece % pieces * piece_rows;
      const int rows = std::min<int64_t>(piece_rows, height - top);
      const auto offsets = stacks.Advance(stacks.starts[piece / pieces], top);
      const uint64_t index = first_index + offsets[kIndex];
      if (!stacks.RowsShareDraws()) {
        const ShortRuns runs = {.key = problem.key + offsets[kKey],
                                .key_words = problem.key_words,
                                .key_stride = stride[kKey],
                                .index = index,
                                .index_stride = stride[kIndex],
                                .length = length};
        runs.Draw(rows, draws);
      } else if (piece == begin || top == 0) {
        uint16_t room[Stream::RoomFor(kPieceDraws)];
        const uint16_t* row = StreamOf(problem, offsets).Draw(index, length, room);
        for (int copy = 0; copy < rows; ++copy) std::copy_n(row, length, draws + copy * length);
      }
      const int stretches = is_one_stretch ? 1 : rows;
      for (int row = 0; row < stretches; ++row) {
        apply(stacks.Advance(offsets, row), 0, rows / stretches * length, draws + row * length);
      }
    }
  };
  const double row_cost = 0.5 * length + (stacks.RowsShareDraws() ? 0 : 8);
  workers.ForRanges(stacks.starts.size() * pieces, piece_rows * row_cost, process);
}

void ForStretches(const Problem& problem, Workers& workers, auto apply) {
  if (problem.runs.size() * problem.run_length == 0) return;
  const Stacks stacks(problem);
  if (problem.run_length <= (stacks.RowsShareDraws() ? kPieceDraws : kShortRun)) {
    ForShortRuns(problem, stacks, workers, apply);
  } else {
    ForLongRuns(problem, workers, apply);
  }
}

void Apply(Call& call, Workers& workers) {
  const Problem problem = Parse(call, false);
  WithFloatType(problem.dtype, [&]<typename T>() {
    using A = Wide<T>;
    const bool stream = OutgrowsCache(problem.runs.size() * problem.run_length * sizeof(T));
    const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
      const A rate = static_cast<const A*>(problem.rate)[offsets[kRate]];
      const Effect<A> effect = EffectOf(rate, problem.upscale);
      const T* x = static_cast<const T*>(problem.x) + offsets[kX] + start;
      const Output<T> y(static_cast<T*>(problem.out) + offsets[kOut] + start, stream);
      ForVectors<A>(count, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
        const auto dropped = LoadDraws<A>(draws + at) < IntLike<A>(effect.threshold);
        const Vec<A> scaled = LoadInOrder(x + at, lanes) * effect.factor;
        y.Put(at, dropped ? Vec<A>{} : scaled, lanes);
      });
    };
    ForStretches(problem, workers, apply);
  });
}

void Mask(Call& call, Workers& workers) {
  const Problem problem = Parse(call, true);
  const auto apply = [&](const auto& offsets, int64_t start, int count, const uint16_t* draws) {
    const int32_t threshold = Threshold(static_cast<const float*>(problem.rate)[offsets[kRate]]);
    bool* keep = static_cast<bool*>(problem.out) + offsets[kOut] + start;
    for (int at = 0; at < count; ++at) keep[at] = draws[at] >= threshold;  // Vectorises as it is.
  };
  ForStretches(problem, workers, apply);
}

const Registration<Workers> apply("dropout", Apply);
const Registration<Workers> mask("dropout_mask", Mask);

}  // namespace
}  // namespace jax_ops::dropout
