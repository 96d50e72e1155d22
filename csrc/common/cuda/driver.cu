#include <future>

#include "common/cuda/driver.h"
#include "common/cuda/platform.cuh"

namespace jax_ops {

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
    return cudaFuncGetAttributes(&attributes, Idle);
  };
  // On a thread of its own, so that the caller's current card and last error stay as they are.
  const cudaError_t status = std::async(std::launch::async, load).get();
  return {cudaGetErrorName(status), cudaGetErrorString(status)};
}

}  // namespace jax_ops
