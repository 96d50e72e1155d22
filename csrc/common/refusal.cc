// The handler by which a compiled program raises an error. It touches no buffer, so one function
// serves the CPU and every card.
#include "common/refusal.h"

#include <string>
#include <string_view>

#include "xla/ffi/api/ffi.h"

namespace jax_ops {
namespace {

namespace ffi = xla::ffi;

ffi::Error Refuse(ffi::RemainingArgs, ffi::RemainingRets, std::string_view message) {
  return ffi::Error::InvalidArgument(std::string(message));
}

// It must not be marked as fit for CUDA graphs: recording one runs even the branches not taken.
XLA_FFI_DEFINE_HANDLER(
    kRefuse, Refuse,
    ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attr<std::string_view>("message"));

}  // namespace

void* RefusalHandler() { return reinterpret_cast<void*>(kRefuse); }

}  // namespace jax_ops
