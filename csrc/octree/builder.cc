#include "octree/builder.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace jax_ops::octree {
namespace {

constexpr int kTaps = 27, kCentre = 13, kOctants = 8;

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

// Moves bit i of a byte to bit 3i.
constexpr auto kSpread = [] {
  std::array<uint32_t, 256> table = {};
  for (int byte = 0; byte < 256; ++byte) {
    for (int bit = 0; bit < 8; ++bit) table[byte] |= (byte >> bit & 1) << 3 * bit;
  }
  return table;
}();

uint64_t Spread(uint32_t cell) { return kSpread[cell & 255] | uint64_t{kSpread[cell >> 8]} << 24; }

// The neighbours of eight siblings lie in a 4x4x4 block of cells. For each cell of it, which of the
// parent's neighbours holds it, and in which octant.
struct Source {
  uint8_t tap, octant;
};
constexpr auto kBlock = [] {
  std::array<Source, 64> block = {};
  for (int cell = 0; cell < 64; ++cell) {
    for (int shift : {4, 2, 0}) {
      const int position = (cell >> shift & 3) + 1;  // From the first of six cells, three parents'.
      block[cell] = {uint8_t(block[cell].tap * 3 + position / 2),
                     uint8_t(block[cell].octant * 2 + position % 2)};
    }
  }
  return block;
}();

void Pad(std::span<int32_t> array, int64_t used) {
  std::fill(array.begin() + used, array.end(), -1);
}

}  // namespace

Builder::Builder(std::span<const float> points, std::span<const int32_t> batch_id, int depth,
                 int full_depth, int batch_size)
    : coordinates_(points), depth_(depth), full_depth_(full_depth), batch_size_(batch_size) {
  Require(1 <= depth && depth <= 16 && 0 <= full_depth && full_depth <= depth, "bad depths");
  Require(0 <= batch_size && batch_size <= 32768, "bad batch size");
  Require(points.size() == 3 * batch_id.size(), "points and batch ids differ in number");
  FindRuns(batch_id);
  int batch_bits = 0;
  while ((1 << batch_bits) < batch_size) ++batch_bits;
  SortRuns(3 * depth + batch_bits);

  occupied_.resize(depth + 1);
  const auto add = [](std::vector<uint64_t>& keys, uint64_t key) {
    if (keys.empty() || keys.back() != key) keys.push_back(key);
  };
  for (const Run& run : runs_) add(occupied_[depth], run.key);
  for (int level = depth; level > full_depth; --level) {
    for (uint64_t key : occupied_[level]) add(occupied_[level - 1], key >> 3);
  }
}

// In float32 and in this order, as ocnn does, so that points fall into the same cells.
float Builder::Scaled(float coordinate) const {
  return (coordinate + 1) * float(1 << (depth_ - 1));
}

uint32_t Builder::Cell(float coordinate) const {
  const float scaled = Scaled(coordinate), last = float((1 << depth_) - 1);
  return int32_t(std::min(scaled > 0 ? scaled : 0, last));
}

void Builder::FindRuns(std::span<const int32_t> batch_id) {
  constexpr size_t kBlockPoints = 256;
  runs_.reserve(batch_id.size());
  for (size_t first = 0; first < batch_id.size(); first += kBlockPoints) {
    const size_t count = std::min(kBlockPoints, batch_id.size() - first);
    uint32_t cells[3 * kBlockPoints];
    for (size_t at = 0; at < 3 * count; ++at) cells[at] = Cell(coordinates_[3 * first + at]);
    uint64_t keys[kBlockPoints], previous = UINT64_MAX;
    size_t starts[kBlockPoints + 1], found = 0;
    for (size_t at = 0; at < count; ++at) {
      const int32_t cloud = batch_id[first + at];
      Require(0 <= cloud && cloud < batch_size_, "a batch id is outside the batch");
      const uint32_t* cell = &cells[3 * at];
      const uint64_t key = uint64_t(cloud) << 3 * depth_ | Spread(cell[0]) << 2 |
                           Spread(cell[1]) << 1 | Spread(cell[2]);
      keys[found] = key;
      starts[found] = at;
      found += key != std::exchange(previous, key);  // Too random for a branch.
    }
    starts[found] = count;
    for (size_t run = 0; run < found; ++run) {
      runs_.push_back({keys[run], starts[run + 1] - starts[run], first + starts[run]});
    }
  }
}

// A stable radix sort, so that a leaf's points are summed in their given order.
void Builder::SortRuns(int key_bits) {
  const int passes = (key_bits + 11) / 12, digit_bits = (key_bits + passes - 1) / passes;
  const uint64_t mask = (1 << digit_bits) - 1;
  std::vector<Run> sorted(runs_.size());
  std::vector<size_t> starts;
  for (int shift = 0; shift < key_bits; shift += digit_bits) {
    starts.assign(mask + 1, 0);
    for (const Run& run : runs_) ++starts[run.key >> shift & mask];
    std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), size_t{0});
    for (const Run& run : runs_) sorted[starts[run.key >> shift & mask]++] = run;
    runs_.swap(sorted);
  }
}

int64_t Builder::Nodes(int depth) const {
  Require(0 <= depth && depth <= depth_, "no such depth");
  if (depth <= full_depth_) return int64_t{batch_size_} << 3 * depth;
  return kOctants * occupied_[depth - 1].size();
}

int64_t Builder::NonemptyNodes(int depth) const {
  const int64_t nodes = Nodes(depth);
  return depth < full_depth_ ? nodes : occupied_[depth].size();
}

void Builder::Fill(int depth, const Level& level, const Level* parent) const {
  const int64_t nodes = Nodes(depth), rows = level.children.size();
  const int64_t nonempty = NonemptyNodes(depth), nonempty_rows = level.nonempty_rows.size();
  Require(nodes <= rows && nonempty <= nonempty_rows && rows <= INT32_MAX, "wrong number of rows");
  Require(std::ssize(level.cells) == 4 * rows && std::ssize(level.neighbors) == kTaps * rows &&
              std::ssize(level.nonempty_neighbors) == kTaps * nonempty_rows,
          "a level's arrays differ in length");
  Require((parent != nullptr) == (depth > 0), "every depth but 0 needs its parent");

  FillChildren(depth, level);
  if (parent) {
    FillFromParents(depth, level, *parent);
  } else {
    Pad(level.neighbors, 0);
    for (int32_t cloud = 0; cloud < nodes; ++cloud) {
      std::ranges::copy(std::array{0, 0, 0, cloud}, &level.cells[4 * cloud]);
      level.neighbors[kTaps * cloud + kCentre] = cloud;
    }
  }
  FillNonemptyNeighbors(depth, level);
  Pad(level.cells, 4 * nodes);
  Pad(level.neighbors, kTaps * nodes);
  Pad(level.nonempty_rows, nonempty);
  Pad(level.nonempty_neighbors, kTaps * nonempty);
}

void Builder::FillChildren(int depth, const Level& level) const {
  Pad(level.children, 0);
  int64_t parent = -1;
  for (int64_t rank = 0, count = NonemptyNodes(depth); rank < count; ++rank) {
    int64_t row = rank;
    if (depth >= full_depth_) {
      const std::vector<uint64_t>& keys = occupied_[depth];
      parent += rank == 0 || keys[rank] >> 3 != keys[rank - 1] >> 3;
      row = depth == full_depth_ ? keys[rank] : kOctants * parent + (keys[rank] & 7);
    }
    level.children[row] = rank;
    level.nonempty_rows[rank] = row;
  }
}

void Builder::FillFromParents(int depth, const Level& level, const Level& parent) const {
  for (int64_t rank = 0, count = NonemptyNodes(depth - 1); rank < count; ++rank) {
    const int32_t* around = &parent.nonempty_neighbors[kTaps * rank];
    int32_t block[64];
#pragma GCC unroll 64
    for (int cell = 0; cell < 64; ++cell) {
      block[cell] = std::max(around[kBlock[cell].tap] * kOctants + kBlock[cell].octant, -1);
    }
    const int32_t* above = &parent.cells[4 * int64_t{parent.nonempty_rows[rank]}];
    for (int octant = 0; octant < kOctants; ++octant) {
      const int x = octant >> 2, y = octant >> 1 & 1, z = octant & 1;
      const int64_t row = kOctants * rank + octant;
      const std::array cell = {2 * above[0] + x, 2 * above[1] + y, 2 * above[2] + z, above[3]};
      std::ranges::copy(cell, &level.cells[4 * row]);
      const int32_t* corner = block + 16 * x + 4 * y + z;
#pragma GCC unroll 9
      for (int line = 0; line < 9; ++line) {
        __builtin_memcpy(&level.neighbors[kTaps * row + 3 * line],
                         corner + line / 3 * 16 + line % 3 * 4, 3 * sizeof(int32_t));
      }
    }
  }
}

void Builder::FillNonemptyNeighbors(int depth, const Level& level) const {
  for (int64_t rank = 0, count = NonemptyNodes(depth); rank < count; ++rank) {
    const int32_t* around = &level.neighbors[kTaps * int64_t{level.nonempty_rows[rank]}];
    for (int tap = 0; tap < kTaps; ++tap) {
      const int32_t absent = around[tap] >> 31;  // All ones for -1; too random for a branch.
      level.nonempty_neighbors[kTaps * rank + tap] = level.children[around[tap] & ~absent] | absent;
    }
  }
}

// Sums value(point, channel) over each leaf, and divides by finish(sums, count).
template <typename Totals, typename Value, typename Finish>
void Builder::ReduceLeaves(Totals sums, Value value, Finish finish, std::span<float> out) const {
  Require(out.size() >= NonemptyNodes(depth_) * sums.size(), "too few rows for the leaves");
  auto next = out.begin();
  for (auto run = runs_.begin(); run != runs_.end();) {
    std::ranges::fill(sums, 0);
    size_t count = 0;
    for (const uint64_t key = run->key; run != runs_.end() && run->key == key; ++run) {
      for (size_t point = run->first, end = point + run->count; point < end; ++point, ++count) {
        for (size_t at = 0; at < sums.size(); ++at) sums[at] += value(point, at);
      }
    }
    const double divisor = finish(sums, count);
    for (double sum : sums) *next++ = sum / divisor;
  }
  std::fill(next, out.end(), 0);
}

void Builder::MeanOffsets(std::span<float> out) const {
  const auto offset = [this](int64_t point, int64_t axis) {
    const float coordinate = coordinates_[3 * point + axis];
    return double{Scaled(coordinate)} - Cell(coordinate) - 0.5;
  };
  const auto divisor = [](const auto&, size_t count) { return double(count); };
  ReduceLeaves(std::array<double, 3>(), offset, divisor, out);
}

void Builder::MeanValues(std::span<const float> values, int64_t channels, bool normalise,
                         std::span<float> out) const {
  Require(values.size() == coordinates_.size() / 3 * channels,
          "values and points differ in number");
  const auto value = [&](int64_t point, int64_t channel) {
    return values[point * channels + channel];
  };
  const auto divisor = [normalise](const std::vector<double>& sums, size_t count) {
    if (!normalise) return double(count);
    return std::max(std::sqrt(std::inner_product(sums.begin(), sums.end(), sums.begin(), 0.0)),
                    1e-12);
  };
  ReduceLeaves(std::vector<double>(channels), value, divisor, out);
}

}  // namespace jax_ops::octree
