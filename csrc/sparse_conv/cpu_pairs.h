// The present entries of a table, as lists of pairs for one tap and one block of rows.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "common/cpu/scratch.h"
#include "sparse_conv/problem.h"

namespace jax_ops::sparse_conv {

struct Pair {
  int32_t source;  // The row that is read.
  int32_t target;  // The row that it is added to, counted from the start of the block.
};

// Lists a column's entries for `rows` rows of the table, in `room`, which holds that many.
inline std::span<const Pair> GatherPairs(const Problem& problem, const int32_t* column,
                                         int64_t rows, Pair* room) {
  const int64_t taps = problem.taps;
  const uint32_t limit = std::min<int64_t>(problem.x_rows, int64_t{1} << 31);
  Pair* next = room;
  for (int32_t row = 0; row < rows; ++row, column += taps) {
    const int32_t entry = *column;
    *next = {entry, row};
    next += uint32_t(entry) < limit;  // Presence is too random for a branch.
  }
  return {room, next};
}

// Whether `rows` rows of the table are all negative, as padding is. Far faster than listing them.
inline bool IsPadding(const Problem& problem, const int32_t* entries, int64_t rows) {
  int32_t signs = -1;
  for (int64_t at = 0; at < problem.taps && rows > 0; ++at) signs &= entries[at];
  if (signs >= 0) return false;
  for (int64_t at = 0, size = rows * problem.taps; at < size; ++at) signs &= entries[at];
  return signs < 0;
}

// The table turned round, by a stable counting sort: sources are rows of y, and targets rows of x.
class ReversedPairs {
 public:
  ReversedPairs(const Problem& problem, int block_bits, Workers& workers)
      : taps_(problem.taps),
        lists_(CeilDiv(problem.x_rows, int64_t{1} << block_bits) * taps_),
        starts_(problem.members.size() * lists_ + 1) {
    const int64_t members = problem.members.size(), entries = problem.y_rows * taps_;
    const int64_t chunks = std::clamp<int64_t>(entries >> 15, 1, workers.count());
    std::vector<int64_t> cursors(members * chunks * lists_);
    const auto scan = [&](auto visit) {
      workers.ForEach(members * chunks, 2.0 * members * entries, [&](int64_t task, int) {
        const int32_t* table = problem.table + problem.members[task / chunks][kTable];
        const int64_t begin = task % chunks * problem.y_rows / chunks;
        const int64_t end = (task % chunks + 1) * problem.y_rows / chunks;
        constexpr int64_t kRows = 256;
        Pair room[kRows];
        for (int64_t first = begin; first < end; first += kRows) {
          if (IsPadding(problem, table + first * taps_, std::min(kRows, end - first))) continue;
          for (int64_t tap = 0; tap < taps_; ++tap) {
            int64_t* cursor = cursors.data() + task * lists_ + tap;
            const int32_t* column = table + first * taps_ + tap;
            for (const Pair pair :
                 GatherPairs(problem, column, std::min(kRows, end - first), room)) {
              visit(cursor[(pair.source >> block_bits) * taps_],
                    Pair{int32_t(first + pair.target), pair.source & ((1 << block_bits) - 1)});
            }
          }
        }
      });
    };
    scan([](int64_t& count, Pair) { ++count; });
    int64_t total = 0;
    for (int64_t member = 0; member < members; ++member) {
      for (int64_t list = 0; list < lists_; ++list) {
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
          total += std::exchange(cursors[(member * chunks + chunk) * lists_ + list], total);
        }
        starts_[member * lists_ + list + 1] = total;
      }
    }
    Pair* pairs = pairs_.Reserve(total);
    scan([pairs](int64_t& cursor, Pair pair) { pairs[cursor++] = pair; });
  }

  std::span<const Pair> Of(int64_t member, int64_t block, int64_t tap) const {
    const int64_t list = member * lists_ + block * taps_ + tap;
    return {pairs_.data() + starts_[list], pairs_.data() + starts_[list + 1]};
  }

 private:
  const int64_t taps_, lists_;
  std::vector<int64_t> starts_;
  Scratch<Pair> pairs_;
};

}  // namespace jax_ops::sparse_conv
