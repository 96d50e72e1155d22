// An octree's max pooling on the CPU, vectorised over channels.
#include <cmath>

#include "common/cpu/memory.h"
#include "common/cpu/workers.h"
#include "common/registry.h"
#include "max_pool/problem.h"

namespace jax_ops::max_pool {
namespace {

template <typename T>
void PoolParent(const Problem& p, const Offsets<kBuffers>& member, int64_t parent) {
  using A = Wide<T>;
  using Index = IntLike<A>;
  const int64_t channels = p.channels;
  const bool real = p.real[member[kReal] + parent];
  const T* children[kOctants];
  Index their_octants[kOctants];
  int count = 0;
  for (int octant = 0; real && octant < kOctants; ++octant) {
    const int32_t row = p.table[member[kTable] + parent * kOctants + octant];
    if (!p.IsRow(row)) continue;
    children[count] = static_cast<const T*>(p.x) + member[kX] + row * channels;
    their_octants[count++] = octant;
  }
  T* const y = static_cast<T*>(p.y) + member[kY] + parent * channels;
  int32_t* const octants = p.octants + member[kOctant] + parent * channels;
  ForVectors<A>(channels, [&](int64_t at, auto lanes) JAX_OPS_INLINE_LAMBDA {
    Vec<A> best = count ? Load(children[0] + at, lanes) : Splat<A>(real ? -INFINITY : 0);
    Vec<Index> chosen = Splat<Index>(count ? their_octants[0] : 0);
    for (int child = 1; child < count; ++child) {
      const Vec<A> value = Load(children[child] + at, lanes);
      const auto beats = Beats(value, best);
      best = beats ? value : best;
      chosen = beats ? Splat(their_octants[child]) : chosen;
    }
    Store(y + at, best, lanes);
    const auto narrow = __builtin_convertvector(chosen, Vec<int32_t, kLanes<A>>);
    constexpr bool kWhole = std::is_same_v<decltype(lanes), AllLanes>;
    __builtin_memcpy(octants + at, &narrow, (kWhole ? kLanes<A> : channels - at) * sizeof(int32_t));
  });
}

void Run(Call& call, Workers& workers) {
  const Problem p = Parse(call);
  WithFloatType(p.dtype, [&]<typename T>() {
    const auto pool = [&](int64_t begin, int64_t end, int) {
      for (int64_t index = begin; index < end; ++index) {
        PoolParent<T>(p, p.members[index / p.parents], index % p.parents);
      }
    };
    workers.ForRanges(p.members.size() * p.parents, 20.0 + p.channels, pool);
  });
}

const Registration<Workers> pool("max_pool", Run);

}  // namespace
}  // namespace jax_ops::max_pool
