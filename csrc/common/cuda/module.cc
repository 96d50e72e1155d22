// The CUDA module. Beside the handlers, it tells the call layer how much scratch a call needs.
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <deque>
#include <functional>
#include <numeric>
#include <stdexcept>

#include "common/cuda/driver.h"
#include "common/cuda/loading.h"
#include "common/cuda/stream.h"
#include "common/kernel_module.h"

namespace jax_ops {
namespace {

class PythonAttributes final : public Attributes {
 public:
  explicit PythonAttributes(nb::dict values) : values_(std::move(values)) {}

  int64_t Int(std::string_view name) const override { return Get<int64_t>(name); }
  double Float(std::string_view name) const override { return Get<double>(name); }
  std::span<const int64_t> Ints(std::string_view name) const override {
    return arrays_.emplace_back(Get<Shape>(name));
  }

 private:
  template <typename T>
  T Get(std::string_view name) const {
    return nb::cast<T>(values_[nb::str(name.data(), name.size())]);
  }

  nb::dict values_;
  mutable std::deque<Shape> arrays_;
};

// Shapes, and the names of dtypes.
using Buffers = std::vector<std::pair<Shape, std::string>>;

std::vector<Tensor> WithoutData(const Buffers& buffers) {
  std::vector<Tensor> tensors;
  for (const auto& [shape, dtype] : buffers) {
    const int64_t size = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
    tensors.push_back({nullptr, DTypeNamed(dtype), shape, {}, size});
  }
  return tensors;
}

// Runs the kernel's host code without launching anything, so that its plan has one source.
Stream Rehearse(const std::string& name, const Buffers& operands, const Buffers& results,
                nb::dict values) {
  const PythonAttributes attributes(std::move(values));
  Call call(WithoutData(operands), WithoutData(results), attributes);
  for (const auto& kernel : Kernel<Stream>::All()) {
    if (name != kernel.name) continue;
    Stream rehearsal;
    kernel.run(call, rehearsal);
    return rehearsal;
  }
  throw std::invalid_argument("there is no CUDA kernel named " + name);
}

int64_t ScratchBytes(const std::string& name, const Buffers& operands, const Buffers& results,
                     nb::dict values) {
  return Rehearse(name, operands, results, values).scratch_used();
}

// Threads, and bytes of shared memory.
std::pair<int, int> LargestBlock(const std::string& name, const Buffers& operands,
                                 const Buffers& results, nb::dict values) {
  const BlockSize block = Rehearse(name, operands, results, values).largest_block();
  return {block.threads, block.shared_bytes};
}

// The number of blocks in each launch.
std::vector<int64_t> Grids(const std::string& name, const Buffers& operands, const Buffers& results,
                           nb::dict values) {
  return Rehearse(name, operands, results, values).grids();
}

std::vector<std::string> LaunchableNames() {
  std::vector<std::string> names;
  for (const Launchable& kernel : Launchables()) names.push_back(kernel.mangled_name);
  return names;
}

// Turns each handler into a dictionary of stages, as JAX takes them, that loads the kernels first.
void AddLoadingStage(nb::dict handlers) {
  static const Target loading = LoadingStage();
  for (nb::handle name : handlers.keys()) {
    nb::dict stages;
    stages[loading.name] = nb::capsule(loading.handler);
    stages["execute"] = nb::object(handlers[name]);
    handlers[name] = stages;
  }
}

}  // namespace
}  // namespace jax_ops

JAX_OPS_DEFINE_MODULE(module) {
  jax_ops::DefineHandlers(module);
  jax_ops::AddLoadingStage(module.attr("handlers"));
  module.def("launchable_names", jax_ops::LaunchableNames);
  module.def("grids", jax_ops::Grids);
  module.def("scratch_bytes", jax_ops::ScratchBytes);
  module.def("largest_block", jax_ops::LargestBlock);
#ifdef JAX_OPS_HAS_DRIVER
  module.def("driver_version", jax_ops::DriverVersion);
  module.def("runtime_version", jax_ops::RuntimeVersion);
  module.def("try_card", jax_ops::TryCard);
  module.attr("architectures") = JAX_OPS_BUILT_FOR;
#endif
}
