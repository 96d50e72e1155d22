// A convolution and its transpose in one form, in which each result gathers its sources.
//
// The transpose of a strided convolution has several phases: results that lie a stride apart take
// the same taps, and no product is spent on the zeros between the sources.
#pragma once

#include <vector>

#include "conv/problem.h"

namespace jax_ops::conv {

// One side of a phase. Result i lies at `first + i * result_step`, and each of its taps reads the
// source at `i * source_step + offset`.
struct Reach {
  struct Tap {
    int64_t number, offset;
  };

  int64_t first, result_step, count, source_step;
  std::vector<Tap> taps;  // By rising offset.

  // Whether all the taps of a result lie within so many sources.
  bool IsInside(int64_t source, int64_t sources) const {
    return taps.empty() ||
           (source + taps.front().offset >= 0 && source + taps.back().offset < sources);
  }
};

struct Phase {
  Reach down, across;

  int64_t pixels() const { return down.count * across.count; }
  int64_t taps() const { return down.taps.size() * across.taps.size(); }
};

inline std::vector<Reach> ReachesOf(const WindowSide& side, bool transposed) {
  if (!transposed) {
    Reach reach = {0, 1, side.outputs, side.stride, {}};
    for (int64_t tap = 0; tap < side.taps; ++tap) reach.taps.push_back({tap, side.InputOf(0, tap)});
    return {reach};
  }
  std::vector<Reach> reaches;
  for (int64_t first = 0; first < std::min(side.stride, side.inputs); ++first) {
    Reach reach = {first, side.stride, CeilDiv(side.inputs - first, side.stride), 1, {}};
    for (int64_t tap = side.taps - 1; tap >= 0; --tap) {
      const int64_t distance = first - side.InputOf(0, tap);
      if (distance % side.stride == 0) reach.taps.push_back({tap, distance / side.stride});
    }
    reaches.push_back(reach);
  }
  return reaches;
}

inline std::vector<Phase> PhasesOf(const Problem& p, bool transposed) {
  std::vector<Phase> phases;
  for (const Reach& down : ReachesOf(p.down, transposed)) {
    for (const Reach& across : ReachesOf(p.across, transposed)) phases.push_back({down, across});
  }
  return phases;
}

}  // namespace jax_ops::conv
