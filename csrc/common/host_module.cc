// Host code that runs on any processor and needs no XLA.
#include <nanobind/nanobind.h>

#include "common/module_name.h"
#include "octree/bindings.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace nb = nanobind;

namespace {

// The instruction sets that this machine can run, from the lowest to the highest.
nb::list InstructionSets() {
  nb::list sets;
  sets.append("baseline");
#ifdef __x86_64__
  // Older Clang cannot ask for F16C by name.
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (!(f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))) return sets;
  sets.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.append("avx512");
  }
#endif
  return sets;
}

}  // namespace

JAX_OPS_DEFINE_MODULE(module) {
  module.def("instruction_sets", InstructionSets);
  jax_ops::octree::Bind(module);
}
