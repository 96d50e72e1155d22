#include "common/cpu/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <vector>

namespace jax_ops {

#ifdef __linux__

namespace {

constexpr uintptr_t kHugePage = 2 << 20;
constexpr size_t kLeastBytes = 512 << 10;  // For less, asking the system costs more than it saves.
constexpr int kPopulateWrite = 23;         // MADV_POPULATE_WRITE, which older C libraries lack.
constexpr double kCostOfByte = 0.1;        // Nanoseconds that the system takes to clear it.

struct Stretch {
  uintptr_t begin, end;

  // Advice that the system does not take leaves the pages to ordinary faults.
  void Advise(int advice) const { madvise(reinterpret_cast<void*>(begin), end - begin, advice); }
};

// Cuts whole pages at the borders of huge ones, and keeps the parts in which some page is missing.
std::vector<Stretch> UnmappedParts(Stretch whole, uintptr_t page) {
  std::vector<unsigned char> states((whole.end - whole.begin) / page);
  if (mincore(reinterpret_cast<void*>(whole.begin), whole.end - whole.begin, states.data())) {
    return {};
  }
  const auto state = [&](uintptr_t place) { return states.begin() + (place - whole.begin) / page; };
  std::vector<Stretch> parts;
  for (uintptr_t begin = whole.begin; begin < whole.end;) {
    const uintptr_t end = std::min((begin / kHugePage + 1) * kHugePage, whole.end);
    if (!std::all_of(state(begin), state(end), [](unsigned char bits) { return bits & 1; })) {
      parts.push_back({begin, end});
    }
    begin = end;
  }
  return parts;
}

}  // namespace

void MapPages(void* data, size_t bytes, Workers& workers) {
  if (bytes < kLeastBytes) return;
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const Stretch whole = {(address + page - 1) / page * page, (address + bytes) / page * page};
  const std::vector<Stretch> parts = UnmappedParts(whole, page);
  if (parts.empty()) return;
  if (bytes >= kHugePage) whole.Advise(MADV_HUGEPAGE);
  // Left to the kernel's own loop, several threads would meet in one huge page, and each clear it.
  workers.ForEach(parts.size(), parts.size() * kHugePage * kCostOfByte,
                  [&](int64_t index, int) { parts[index].Advise(kPopulateWrite); });
}

#else

void MapPages(void*, size_t, Workers&) {}

#endif

}  // namespace jax_ops
