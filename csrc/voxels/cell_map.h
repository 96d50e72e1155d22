// A hash table from the numbers of cells to values. Its size follows what it holds, and never the
// volume of the grid.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <utility>
#include <vector>

namespace jax_ops::voxels {

template <typename Value>
class CellMap {
 public:
  struct Slot {
    int64_t cell = kFree;
    Value value = {};
  };
  static constexpr int64_t kFree = -1;

  // It starts with room for about so many cells, and grows.
  explicit CellMap(size_t expected = 0)
      : slots_(std::bit_ceil(std::max<size_t>(kSlotsForACell * expected, 256))),
        shift_(64 - std::countr_zero(slots_.size())) {}

  // A cell that is not there has a value of zero.
  Value Find(int64_t cell) const { return slots_[PlaceOf(cell)].value; }

  // Adds the cell if it is not there. The reference lasts until the next call.
  Value& operator[](int64_t cell) {
    if (kSlotsForACell * size_ >= slots_.size()) Grow();
    const size_t place = PlaceOf(cell);
    size_ += slots_[place].cell == kFree;
    slots_[place].cell = cell;
    return slots_[place].value;
  }

  // In no particular order.
  std::vector<Slot> Entries() const {
    std::vector<Slot> entries(size_ + 1);
    size_t count = 0;
    for (const Slot& slot : slots_) {
      entries[count] = slot;
      count += slot.cell != kFree;
    }
    entries.pop_back();
    return entries;
  }

 private:
  // Of the cell, or of the free slot that it would take.
  size_t PlaceOf(int64_t cell) const {
    // One product alone would crowd the cells of a line or a plane, for some sizes of grid.
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const uint64_t mixed = cell * kGoldenRatio;
    size_t place = (mixed ^ mixed >> 32) * kGoldenRatio >> shift_;
    // One test for both, since no processor can predict whether a cell is there.
    while (std::min<uint64_t>(slots_[place].cell ^ cell, slots_[place].cell ^ kFree) != 0) {
      place = (place + 1) & (slots_.size() - 1);
    }
    return place;
  }

  void Grow() {
    const std::vector<Slot> old = std::exchange(slots_, std::vector<Slot>(2 * slots_.size()));
    --shift_;
    for (const Slot& slot : old) {
      if (slot.cell != kFree) slots_[PlaceOf(slot.cell)] = slot;
    }
  }

  // Most searches are for cells that are not there, and those are short only in a sparse table.
  static constexpr size_t kSlotsForACell = 4;
  std::vector<Slot> slots_;
  int shift_;
  size_t size_ = 0;
};

}  // namespace jax_ops::voxels
