// Builds an octree on the host in two steps: the constructor finds the nodes, and the caller, now
// knowing the counts, supplies arrays to fill. Rows beyond the real ones become padding.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace jax_ops::octree {

// The arrays of one depth. Each has the rows of all nodes, or of the non-empty ones.
struct Level {
  std::span<int32_t> cells;               // All nodes: x, y, z and the batch id.
  std::span<int32_t> children;            // All nodes.
  std::span<int32_t> neighbors;           // All nodes, 27 columns.
  std::span<int32_t> nonempty_rows;       // Non-empty nodes: their rows among all nodes.
  std::span<int32_t> nonempty_neighbors;  // Non-empty nodes, 27 columns.
};

class Builder {
 public:
  // `points` holds x, y, z in [-1, 1], and must outlive the builder.
  Builder(std::span<const float> points, std::span<const int32_t> batch_id, int depth,
          int full_depth, int batch_size);

  int64_t Nodes(int depth) const;
  int64_t NonemptyNodes(int depth) const;

  // `parent` is the filled level above, or null at depth 0.
  void Fill(int depth, const Level& level, const Level* parent) const;

  // For each non-empty leaf, the mean offset of its points from its centre, in cells.
  void MeanOffsets(std::span<float> out) const;
  // For each non-empty leaf, the mean of its points' rows of `values`; or, with `normalise`, their
  // sum at unit length.
  void MeanValues(std::span<const float> values, int64_t channels, bool normalise,
                  std::span<float> out) const;

 private:
  // Consecutive points in one cell. A scanner records neighbours together, so this saves sorting.
  struct Run {
    uint64_t key;  // The batch id, followed at once by the cell's interleaved bits.
    uint64_t count : 16, first : 48;
  };

  float Scaled(float coordinate) const;
  uint32_t Cell(float coordinate) const;
  void FindRuns(std::span<const int32_t> batch_id);
  void SortRuns(int key_bits);
  void FillChildren(int depth, const Level& level) const;
  void FillFromParents(int depth, const Level& level, const Level& parent) const;
  void FillNonemptyNeighbors(int depth, const Level& level) const;
  template <typename Totals, typename Value, typename Finish>
  void ReduceLeaves(Totals sums, Value value, Finish finish, std::span<float> out) const;

  std::span<const float> coordinates_;
  int depth_, full_depth_, batch_size_;
  std::vector<Run> runs_;                        // In key order.
  std::vector<std::vector<uint64_t>> occupied_;  // By depth, the keys that contain points.
};

}  // namespace jax_ops::octree
