// How a handler meets XLA's GPU runtime. The emulator has its own version of this file.
#pragma once

#include <functional>

#include "common/cuda/stream.h"
#include "common/xla_call.h"

namespace jax_ops {

using StreamContext = ffi::PlatformStream<CUstream_st*>;

// Runs `body` with the call's buffers on the device, where XLA has already put them.
inline void OnDevice(Call&, const std::function<void()>& body) { body(); }

}  // namespace jax_ops
