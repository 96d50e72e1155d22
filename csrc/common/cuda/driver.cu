#include <future>

#include "common/cuda/driver.h"
#include "common/cuda/loading.h"
#include "common/cuda/platform.cuh"

namespace jax_ops {
namespace {

// All kernels are built for the same cards, so one answers for the rest.
const void* AnyKernel() { return Launchables().front().entry; }

// Asking for a kernel's attributes loads it.
bool IsBuiltForAmpere(const void* entry) {
  cudaFuncAttributes attributes;
  CheckCuda(cudaFuncGetAttributes(&attributes, entry));
  return attributes.ptxVersion >= 80;
}

}  // namespace

int DriverVersion() {
  int version = 0;
  CheckCuda(cudaDriverGetVersion(&version));
  return version;
}

int RuntimeVersion() { return CUDART_VERSION; }

std::pair<std::string, std::string> TryCard(int ordinal) {
  const auto load = [ordinal] {
    if (const cudaError_t status = cudaSetDevice(ordinal)) return status;
    cudaFuncAttributes attributes;
    return cudaFuncGetAttributes(&attributes, AnyKernel());
  };
  // On a thread of its own, so that the caller's current card and last error stay as they are.
  const cudaError_t status = std::async(std::launch::async, load).get();
  return {cudaGetErrorName(status), cudaGetErrorString(status)};
}

int CurrentCard() {
  int ordinal = 0;
  CheckCuda(cudaGetDevice(&ordinal));
  return ordinal;
}

void LoadKernel(const void* entry) {
  // The least that any card from sm_80 on allows. Code for sm_75 keeps within the default, 48 KB.
  // Raising the limit takes the same lock in the driver as loading does, so it too is done here.
  constexpr int kMostSharedBytes = 99 * 1024;
  if (IsBuiltForAmpere(entry)) {
    CheckCuda(
        cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, kMostSharedBytes));
  }
}

bool CardHasAmpereCode() { return IsBuiltForAmpere(AnyKernel()); }

}  // namespace jax_ops
