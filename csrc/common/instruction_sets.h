// Asks the processor what it can run.
#pragma once

#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jax_ops {

// From the lowest to the highest.
inline std::vector<const char*> InstructionSets() {
  std::vector<const char*> sets = {"baseline"};
#ifdef __x86_64__
  // Older Clang cannot ask for F16C by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back("avx512");
  }
#endif
  return sets;
}

}  // namespace jax_ops
