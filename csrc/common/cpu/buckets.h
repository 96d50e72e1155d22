// A stable counting sort.
#pragma once

#include <numeric>
#include <span>
#include <vector>

#include "common/cpu/scratch.h"

namespace jax_ops {

// Items in numbered buckets. Within a bucket they keep the order in which they were given.
template <typename Item>
class Buckets {
 public:
  Buckets() = default;
  Buckets(int64_t buckets, auto list) { Fill(buckets, list); }

  // list(add) calls add(bucket, item) for each item. It runs twice.
  void Fill(int64_t buckets, auto list) {
    // The counts stand two places on, so that filling a bucket moves its start to the next one's.
    starts_.assign(buckets + 2, 0);
    list([&](int64_t bucket, const Item&) { ++starts_[bucket + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    items_.Reserve(starts_.back());
    list([&](int64_t bucket, const Item& item) { items_[starts_[bucket + 1]++] = item; });
  }

  std::span<Item> all() const { return {items_.data(), size_t(starts_.back())}; }
  std::span<Item> Of(int64_t bucket) const {
    return all().subspan(starts_[bucket], starts_[bucket + 1] - starts_[bucket]);
  }

 private:
  std::vector<int64_t> starts_;
  Scratch<Item> items_;
};

}  // namespace jax_ops
