// The CUDA kernels as XLA FFI handlers. Each has one more result than its CPU namesake: scratch.
#include <exception>
#include <string>

#include "common/cuda/context.h"
#include "common/cuda/loading.h"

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

Target LoadingStage() {
  auto load = [] {
    try {
      LoadKernels();
      return ffi::Error::Success();
    } catch (const std::exception& error) {
      return ffi::Error::Internal(std::string("jax_ops: its kernels do not load on this card (") +
                                  error.what() +
                                  "). `python -m jax_ops` gives the cause and the remedy.");
    }
  };
  return MakeTarget(kLoadingStageName, ffi::Ffi::Bind<kLoadingStage>().To(load));
}

}  // namespace jax_ops
