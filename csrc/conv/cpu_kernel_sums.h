// A kernel's gradient as the total of shares, which tasks sum by themselves. Their number depends
// only on the problem, so the total does not depend on the threads.
#pragma once

#include "common/cpu/memory.h"
#include "common/cpu/scratch.h"
#include "conv/problem.h"

namespace jax_ops::conv {

class KernelSums {
 public:
  // Each run of `sharing` members has a gradient of its own.
  KernelSums(const Problem& p, int64_t sharing, int64_t wanted_shares)
      : p_(p),
        sharing_(sharing),
        runs_(p.members.size() / sharing),
        size_(p.kernel_size()),
        shares_(std::clamp<int64_t>(std::min(wanted_shares, kSpareElements / (runs_ * size_)), 1,
                                    kMostShares)),
        spare_(runs_ * (shares_ - 1) * size_) {}

  int64_t runs() const { return runs_; }
  int64_t shares() const { return shares_; }

  float* Of(int64_t run, int64_t share) const {
    if (share == 0) return p_.At<float>(kKernelGradient, p_.members[run * sharing_]);
    return &spare_[(run * (shares_ - 1) + share - 1) * size_];
  }

  void AddShares(Workers& workers) const {
    for (int64_t run = 0; shares_ > 1 && run < runs_; ++run) {
      workers.ForRanges(size_, 0.2 * shares_, [&](int64_t begin, int64_t end, int) {
        float* total = Of(run, 0) + begin;
        for (int64_t share = 1; share < shares_; ++share) {
          const float* part = Of(run, share) + begin;
          ForVectors<float>(end - begin, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
            Store(total + at, Load(total + at, lanes) + Load(part + at, lanes), lanes);
          });
        }
      });
    }
  }

 private:
  static constexpr int64_t kMostShares = 32, kSpareElements = 5 << 18;

  const Problem& p_;
  const int64_t sharing_, runs_, size_, shares_;
  const Scratch<float> spare_;
};

}  // namespace jax_ops::conv
