// The present entries of a table, as lists of pairs for one tap and one block of rows.
#pragma once

#include <algorithm>
#include <numeric>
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

// Whether `taps` columns of `rows` rows of the table are all negative, as padding is. Far faster
// than listing them.
inline bool IsPadding(const Problem& problem, const int32_t* entries, int64_t rows, int64_t taps) {
  for (int64_t row = 0; row < rows; ++row, entries += problem.taps) {
    int32_t signs = -1;
    for (int64_t tap = 0; tap < taps; ++tap) signs &= entries[tap];
    if (signs >= 0) return false;
  }
  return true;
}

inline bool IsPadding(const Problem& problem, const int32_t* entries, int64_t rows) {
  return IsPadding(problem, entries, rows, problem.taps);
}

// The table turned round, by a stable counting sort: sources are rows of y, and targets rows of x.
class ReversedPairs {
 public:
  ReversedPairs(const Problem& problem, int block_bits, Workers& workers)
      : problem_(problem),
        block_bits_(block_bits),
        blocks_(CeilDiv(problem.x_rows, int64_t{1} << block_bits)),
        // With more blocks than rows of y, most lists of one block and one tap would be empty.
        has_list_for_each_tap_(blocks_ <= problem.y_rows) {
    has_list_for_each_tap_ ? SortByBlockAndTap(workers) : SortByBlock();
  }

  // Calls visit(tap, pairs) for the taps that have pairs in a block, in order.
  void ForTaps(int64_t member, int64_t block, auto&& visit) const {
    const int64_t list = member * blocks_ + block, taps = problem_.taps;
    int64_t tap = 0;
    int64_t begin = starts_[has_list_for_each_tap_ ? list * taps : list];
    const int64_t last = starts_[has_list_for_each_tap_ ? (list + 1) * taps : list + 1];
    while (begin < last) {
      int64_t end = begin;
      if (has_list_for_each_tap_) {
        while ((end = starts_[list * taps + tap + 1]) == begin) ++tap;
      } else {
        tap = tap_of_pair_[begin];
        while (end < last && tap_of_pair_[end] == tap) ++end;
      }
      visit(tap, std::span<const Pair>(pairs_.data() + begin, pairs_.data() + end));
      begin = end;
    }
  }

 private:
  // `row` of y reads `entry` of x.
  Pair Reverse(int64_t row, int32_t entry) const {
    return {int32_t(row), entry & ((1 << block_bits_) - 1)};
  }

  void SortByBlockAndTap(Workers& workers) {
    const Problem& problem = problem_;
    const int64_t members = problem.members.size(), taps = problem.taps, lists = blocks_ * taps;
    const int64_t entries = problem.y_rows * taps;
    const int64_t chunks = std::clamp<int64_t>(entries >> 15, 1, workers.count());
    std::vector<int64_t> cursors(members * chunks * lists);
    const auto scan = [&](auto visit) {
      workers.ForEach(members * chunks, 2.0 * members * entries, [&](int64_t task, int) {
        const int32_t* table = problem.table + problem.members[task / chunks][kTable];
        const int64_t begin = task % chunks * problem.y_rows / chunks;
        const int64_t end = (task % chunks + 1) * problem.y_rows / chunks;
        constexpr int64_t kRows = 256;
        Pair room[kRows];
        for (int64_t first = begin; first < end; first += kRows) {
          if (IsPadding(problem, table + first * taps, std::min(kRows, end - first))) continue;
          for (int64_t tap = 0; tap < taps; ++tap) {
            int64_t* cursor = cursors.data() + task * lists + tap;
            const int32_t* column = table + first * taps + tap;
            for (const Pair pair :
                 GatherPairs(problem, column, std::min(kRows, end - first), room)) {
              visit(cursor[(pair.source >> block_bits_) * taps],
                    Reverse(first + pair.target, pair.source));
            }
          }
        }
      });
    };
    scan([](int64_t& count, Pair) { ++count; });
    starts_.resize(members * lists + 1);
    int64_t total = 0;
    for (int64_t member = 0; member < members; ++member) {
      for (int64_t list = 0; list < lists; ++list) {
        for (int64_t chunk = 0; chunk < chunks; ++chunk) {
          total += std::exchange(cursors[(member * chunks + chunk) * lists + list], total);
        }
        starts_[member * lists + list + 1] = total;
      }
    }
    Pair* pairs = pairs_.Reserve(total);
    scan([pairs](int64_t& cursor, Pair pair) { pairs[cursor++] = pair; });
  }

  // It reads the table a tap at a time, which leaves each block's pairs in the order of their taps.
  void SortByBlock() {
    const int64_t members = problem_.members.size(), taps = problem_.taps;
    const auto scan = [&](auto visit) {
      for (int64_t member = 0; member < members; ++member) {
        const int32_t* table = problem_.table + problem_.members[member][kTable];
        for (int64_t tap = 0; tap < taps; ++tap) {
          for (int64_t row = 0; row < problem_.y_rows; ++row) {
            const int32_t entry = table[row * taps + tap];
            if (!problem_.IsRow(entry)) continue;
            visit(member * blocks_ + (entry >> block_bits_), tap, Reverse(row, entry));
          }
        }
      }
    };
    starts_.resize(members * blocks_ + 1);
    scan([&](int64_t list, int64_t, Pair) { ++starts_[list + 1]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    pairs_.Reserve(starts_.back());
    tap_of_pair_.Reserve(starts_.back());
    std::vector<int64_t> cursors = starts_;
    scan([&](int64_t list, int64_t tap, Pair pair) {
      tap_of_pair_[cursors[list]] = tap;
      pairs_[cursors[list]++] = pair;
    });
  }

  const Problem& problem_;
  const int block_bits_;
  const int64_t blocks_;
  // Otherwise a block has one list, and each pair names its tap.
  const bool has_list_for_each_tap_;
  std::vector<int64_t> starts_;
  Scratch<Pair> pairs_;
  Scratch<int64_t> tap_of_pair_;
};

}  // namespace jax_ops::sparse_conv
