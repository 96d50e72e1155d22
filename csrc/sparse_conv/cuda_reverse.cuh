// Turns a table round, so that the transposed convolution can gather too.
#pragma once

#include "common/cuda/device.cuh"
#include "sparse_conv/problem.h"

namespace jax_ops::sparse_conv {

// For each row of x and each tap, the rows of the table that name it, as a list from the last to
// the first. Octree tables name none twice, and so pay for `heads` alone.
struct ReversedTable {
  int32_t* heads;    // (members, x_rows, taps); -1 for an empty list.
  int32_t* next;     // (members, y_rows, taps); written only for taps that have repeats.
  int32_t* repeats;  // (members, taps); -1 if a tap has none.
};

static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    FindHeads(const __grid_constant__ Problem p, ReversedTable reversed) {
  const int64_t rows = p.members.size() * p.y_rows;
  for (Cursor at(GridThread(), GridThreads(), p.taps); at.row < rows; at.Advance()) {
    const int64_t member = at.row / p.y_rows, row = at.row % p.y_rows, tap = at.column;
    const int32_t entry = p.table[p.members[member][kTable] + row * p.taps + tap];
    if (!p.IsRow(entry)) continue;
    if (AtomicMax(&reversed.heads[(member * p.x_rows + entry) * p.taps + tap], row) >= 0) {
      AtomicMax(&reversed.repeats[member * p.taps + tap], 0);
    }
  }
}

// One warp links the lists of a tap, in the order of the rows, so that sums have a fixed order.
static __global__ void __launch_bounds__(kThreads, kLeastBlocks)
    LinkRepeats(const __grid_constant__ Problem p, ReversedTable reversed) {
  const int64_t tasks = p.members.size() * p.taps;
  for (int64_t task = GridThread() / kWarp; task < tasks; task += GridThreads() / kWarp) {
    if (reversed.repeats[task] < 0) continue;
    const int64_t member = task / p.taps, tap = task % p.taps;
    const int32_t* column = p.table + p.members[member][kTable] + tap;
    int32_t* heads = reversed.heads + member * p.x_rows * p.taps + tap;
    int32_t* next = reversed.next + member * p.y_rows * p.taps + tap;
    for (int64_t base = 0; base < p.y_rows; base += kWarp) {
      const int64_t row = base + Lane();
      const int32_t entry = row < p.y_rows ? column[row * p.taps] : -1;
      const uint32_t alike = MatchAny(entry), earlier = alike & ((1u << Lane()) - 1);
      if (p.IsRow(entry)) {
        // A head is the latest row seen, or else still its list's last row, which is not before.
        const int64_t before = earlier ? base + HighestBit(earlier) : heads[entry * p.taps];
        next[row * p.taps] = before < row ? before : -1;
      }
      SyncWarp();
      if (p.IsRow(entry) && HighestBit(alike) == Lane()) heads[entry * p.taps] = row;
      SyncWarp();
    }
  }
}

static ReversedTable Reverse(const Problem& p, Stream& stream) {
  const int64_t lists = p.members.size() * p.taps;
  int32_t* heads = stream.Scratch<int32_t>(lists * (p.x_rows + 1));
  const ReversedTable reversed = {heads, stream.Scratch<int32_t>(lists * p.y_rows),
                                  heads ? heads + lists * p.x_rows : nullptr};
  Fill(stream, heads, -1, lists * (p.x_rows + 1));
  Launch<FindHeads>(stream, GridFor(lists * p.y_rows), p, reversed);
  Launch<LinkRepeats>(stream, GridFor(lists * kWarp), p, reversed);
  return reversed;
}

}  // namespace jax_ops::sparse_conv
