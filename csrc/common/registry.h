// The table of a module's kernels. Each kernel adds itself, so a new op edits no list.
#pragma once

#include <vector>

#include "common/call.h"

namespace jax_ops {

// `Device` is what a kernel runs on: the CPU's workers, or a CUDA stream.
template <typename Device>
struct Kernel {
  using Function = void (*)(Call&, Device&);

  const char* name;
  Function run;

  static std::vector<Kernel>& All() {
    static std::vector<Kernel> kernels;
    return kernels;
  }
};

// Define one at namespace scope for each kernel.
template <typename Device>
struct Registration {
  Registration(const char* name, void (*run)(Call&, Device&)) {
    Kernel<Device>::All().push_back({name, run});
  }
};

struct Target {
  const char* name;
  void* handler;  // An XLA_FFI_Handler.
};

// The module's kernels as XLA FFI handlers. Each back end defines it.
std::vector<Target> Targets();

}  // namespace jax_ops
