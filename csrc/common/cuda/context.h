// How a handler meets XLA's GPU runtime. The emulator has its own version of this file.
#pragma once

#include <functional>

#include "common/cuda/stream.h"
#include "common/xla_call.h"

namespace jax_ops {

using StreamContext = ffi::PlatformStream<CUstream_st*>;

// XLA takes every call of a program through this stage, on its card, before it launches anything.
// It does so too for programs that come from an export or from a cache.
constexpr auto kLoadingStage = ffi::ExecutionStage::kInitialize;
constexpr const char* kLoadingStageName = "initialize";

// Runs `body` with the call's buffers on the device, where XLA has already put them.
inline void OnDevice(Call&, const std::function<void()>& body) { body(); }

}  // namespace jax_ops
