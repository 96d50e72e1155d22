// The cells of a coarse grid whose windows hold a voxel of the fine one, in order.
//
// A word has a bit for each of 64 cells along x. Only the words are hashed and sorted.
#include <bit>

#include "common/cpu/workers.h"
#include "common/registry.h"
#include "voxels/cell_map.h"
#include "voxels/problem.h"

namespace jax_ops::voxels {
namespace {

constexpr int kWordCells = 64;
using Words = CellMap<uint64_t>;

// Some cells of the coarse grid along x, on a line of the fine grid.
struct Stretch {
  int64_t cloud, z, y, word;
  uint64_t bits;
};

// Marks a stretch's cells on each line of the coarse grid whose windows hold its own.
void MarkStretch(const Geometry& geometry, const Stretch& stretch, Words& words) {
  const auto& [z, y, x] = geometry.sides;
  for (int64_t i = 0; i < z.taps; ++i) {
    const int64_t plane = OutputReading(z, stretch.z, i);
    for (int64_t j = 0; plane != kNoCell && j < y.taps; ++j) {
      if (const int64_t within = OutputReading(y, stretch.y, j); within != kNoCell) {
        const int64_t line = (stretch.cloud * z.outputs + plane) * y.outputs + within;
        words[line * CeilDiv(x.outputs, kWordCells) + stretch.word] |= stretch.bits;
      }
    }
  }
}

// Rows that follow each other often lie on one line, and are marked together.
Words MarkCells(const Geometry geometry, std::span<const Row> rows) {
  const WindowSide& x = geometry.sides[2];
  Words words(rows.size() / 8);
  Stretch stretch = {};
  for (const Row& row : rows) {
    if (!geometry.Holds(row, /*coarse=*/false)) continue;
    const bool is_on_line =
        (row[0] == stretch.cloud) & (row[1] == stretch.z) & (row[2] == stretch.y);
    if (!is_on_line) {
      if (stretch.bits) MarkStretch(geometry, stretch, words);
      stretch = {row[0], row[1], row[2], x.FirstOutputFrom(row[3], x.taps - 1) / kWordCells, 0};
    }
    for (int64_t tap = x.taps - 1; tap >= 0; --tap) {
      const int64_t cell = OutputReading(x, row[3], tap);
      const uint64_t exists = cell != kNoCell;
      if (exists & (cell / kWordCells != stretch.word)) {
        if (stretch.bits) MarkStretch(geometry, stretch, words);
        stretch.word = cell / kWordCells, stretch.bits = 0;
      }
      stretch.bits |= exists << (cell & (kWordCells - 1));
    }
  }
  if (stretch.bits) MarkStretch(geometry, stretch, words);
  return words;
}

// Returns how many cells there are, also beyond those that fit.
int64_t ListCells(const Geometry& geometry, const Words& words, std::span<Row> rows) {
  const auto& [z, y, x] = geometry.sides;
  const int64_t in_line = CeilDiv(x.outputs, kWordCells), capacity = rows.size();
  std::vector<Words::Slot> entries = words.Entries();
  std::ranges::sort(entries, {}, &Words::Slot::cell);
  int64_t count = 0;
  for (auto [word, bits] : entries) {
    const int64_t line = word / in_line, plane = line / y.outputs,
                  left = word % in_line * kWordCells;
    Row row = {int32_t(plane / z.outputs), int32_t(plane % z.outputs), int32_t(line % y.outputs),
               0};
    for (; bits; bits &= bits - 1, ++count) {
      row[3] = left + std::countr_zero(bits);
      if (count < capacity) rows[count] = row;
    }
  }
  std::ranges::fill(rows.subspan(std::min(count, capacity)), Row{-1, -1, -1, -1});
  return count;
}

void Downsample(Call& call, Workers& workers) {
  const Geometry geometry = ParseGeometry(call.attributes());
  const Tensor& fine = OfRows(call.NextOperand("fine"));
  const Tensor& coarse = OfRows(call.NextResult("coarse"));
  const Tensor& counts = call.NextResult("count").OfType(DType::kInt32).OfShape({});
  call.Finish();
  const Batch<3> members = BatchOf(call, fine, coarse, counts);
  workers.ForRanges(members.size(), 50.0 * fine.shape[0], [&](int64_t begin, int64_t end, int) {
    for (int64_t member = begin; member < end; ++member) {
      const Offsets<3> offsets = members[member];
      const Words words = MarkCells(geometry, RowsOf(fine, offsets[0]));
      const int64_t count = ListCells(geometry, words, RowsOf(coarse, offsets[1]));
      counts.As<int32_t>()[offsets[2]] = std::min<int64_t>(count, INT32_MAX);
    }
  });
}

const Registration<Workers> downsample("voxel_downsample", Downsample);

}  // namespace
}  // namespace jax_ops::voxels
