// The host twin of csrc/common/cuda/context.h: handlers run as CPU targets, with no stream.
#pragma once

#include <cstring>
#include <functional>
#include <vector>

#include "common/cpu/scratch.h"
#include "common/cuda/stream.h"
#include "common/xla_call.h"
#include "machine.h"

namespace jax_ops {

struct StreamContext {};

// On the CPU, XLA has no initialise stage. It runs this one when it builds or loads a program.
constexpr auto kLoadingStage = ffi::ExecutionStage::kInstantiate;
constexpr const char* kLoadingStageName = "instantiate";

// Gives each buffer an allocation of exactly its size, for AddressSanitizer to guard, and poisons
// the results.
inline void OnDevice(Call& call, const std::function<void()>& body) {
  struct Buffer {
    void* host;
    int64_t bytes;
    Scratch<std::byte> device;
  };
  const auto move = [](std::span<Tensor> tensors) {
    std::vector<Buffer> buffers;
    for (Tensor& tensor : tensors) {
      const int64_t bytes = tensor.size * SizeOf(tensor.dtype);
      buffers.push_back({tensor.data, bytes, Scratch<std::byte>(bytes)});
      tensor.data = buffers.back().device.data();
    }
    return buffers;
  };
  const std::vector<Buffer> operands = move(call.operands()), results = move(call.results());
  for (const auto& [host, bytes, device] : operands) {
    if (bytes) std::memcpy(device.data(), host, bytes);
  }
  for (const auto& [host, bytes, device] : results) {
    if (bytes) std::memset(device.data(), emulator::kPoison, bytes);
  }
  body();
  for (const auto& [host, bytes, device] : operands) {
    Require(!bytes || !std::memcmp(device.data(), host, bytes), "emulator: an operand was changed");
  }
  for (const auto& [host, bytes, device] : results) {
    if (bytes) std::memcpy(host, device.data(), bytes);
  }
}

}  // namespace jax_ops

template <>
struct xla::ffi::CtxDecoding<jax_ops::StreamContext> {
  using Type = CUstream_st*;
  template <typename... Ignored>
  static std::optional<Type> Decode(Ignored&&...) {
    return nullptr;
  }
};
