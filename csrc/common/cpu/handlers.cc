// The CPU kernels as XLA FFI handlers.
#include "common/cpu/pages.h"
#include "common/cpu/workers.h"
#include "common/xla_call.h"

namespace jax_ops {

std::vector<Target> Targets() {
  std::vector<Target> targets;
  for (const auto& kernel : Kernel<Workers>::All()) {
    auto run = [kernel](ffi::ThreadPool pool, ffi::RemainingArgs operands,
                        ffi::RemainingRets results, ffi::Dictionary attributes) {
      return RunCall(kernel.name, operands, results, attributes, [&](Call& call) {
        Workers workers(pool.num_threads(),
                        [&pool](std::function<void()> job) { pool.Schedule(std::move(job)); });
        for (const Tensor& result : call.results()) {
          MapPages(result.data, result.size * SizeOf(result.dtype), workers);
        }
        kernel.run(call, workers);
      });
    };
    targets.push_back(MakeTarget(
        kernel.name,
        ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(run)));
  }
  return targets;
}

}  // namespace jax_ops
