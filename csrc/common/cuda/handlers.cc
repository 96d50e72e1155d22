// The CUDA kernels as XLA FFI handlers. Each has one more result than its CPU namesake: scratch.
#include "common/cuda/context.h"

namespace jax_ops {

std::vector<Target> Targets() {
  std::vector<Target> targets;
  for (const auto& kernel : Kernel<Stream>::All()) {
    auto run = [kernel](CUstream_st* handle, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) {
      return RunCall(kernel.name, operands, results, attributes, [&](Call& call) {
        OnDevice(call, [&] {
          Stream stream(handle, call.TakeScratch());
          kernel.run(call, stream);
        });
      });
    };
    targets.push_back(
        MakeTarget(kernel.name,
                   ffi::Ffi::Bind().Ctx<StreamContext>().RemainingArgs().RemainingRets().Attrs().To(
                       run, {ffi::Traits::kCmdBufferCompatible})));
  }
  return targets;
}

}  // namespace jax_ops
