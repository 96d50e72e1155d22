// The bridge from XLA's FFI to kernels, for every back end.
#pragma once

#include <array>
#include <functional>
#include <memory>
#include <utility>

#include "common/call.h"
#include "common/registry.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ops {

namespace ffi = xla::ffi;

// Decodes a call and runs `body` on it. An exception becomes an error that names the kernel.
ffi::Error RunCall(const char* kernel, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, const std::function<void(Call&)>& body);

// XLA wants a distinct plain function for each target. Gives `handler` one.
Target MakeTarget(const char* name, std::unique_ptr<ffi::Ffi> handler);

}  // namespace jax_ops
