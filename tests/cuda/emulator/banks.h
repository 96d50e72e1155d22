// Counts bank conflicts in shared memory, by the rules of NVIDIA's programming guide.
//
// There are 32 banks of 4 bytes. A warp's access goes in phases of 128 bytes: all lanes for words,
// and 16 or 8 at a time for 8 or 16 bytes each. A phase takes as many passes as the most distinct
// words that it wants of one bank.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "machine.h"

namespace jax_ops::emulator {

// Over all launches, until a test takes them.
inline std::atomic<uint32_t> phases, extra_passes;

// What a warp's lanes have done since they last met. They run one after the other, so the nth
// access of each lane by one instruction belongs to the same access of the warp.
class WarpAccesses {
 public:
  void Add(const void* instruction, int lane, int offset, int bytes) {
    Instruction& own = instructions_[instruction];
    own.bytes = bytes;
    own.offsets[lane].push_back(offset);
  }

  void CountAndClear() {
    for (const auto& [_, instruction] : instructions_) {
      const int lanes = 128 / instruction.bytes;
      for (int first = 0; first < kLanes; first += lanes) {
        for (size_t turn = 0; const int passes = instruction.Passes(first, lanes, turn); ++turn) {
          ++phases;
          extra_passes += passes - 1;
        }
      }
    }
    instructions_.clear();
  }

 private:
  struct Instruction {
    int bytes;
    std::array<std::vector<int>, kLanes> offsets;

    // Zero if none of these lanes has that turn. An aligned access conflicts as its first word
    // does.
    int Passes(int first, int lanes, size_t turn) const {
      std::set<int> words;
      for (int lane = first; lane < first + lanes; ++lane) {
        if (turn < offsets[lane].size()) words.insert(offsets[lane][turn] / 4);
      }
      std::array<int, 32> in_bank = {};
      for (int word : words) ++in_bank[word % 32];
      return std::ranges::max(in_bank);
    }
  };

  std::map<const void*, Instruction> instructions_;
};

}  // namespace jax_ops::emulator
