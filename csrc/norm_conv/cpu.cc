// Half a residual block on the CPU: GroupNorm, SiLU, dropout and a 3x3 convolution.
#include <algorithm>

#include "common/registry.h"
#include "group_norm/cpu.h"
#include "norm_conv/cpu_passes.h"

namespace jax_ops::norm_conv {
namespace {

bool HasPixels(const Problem& p) { return p.members.size() * p.height * p.width > 0; }

void Forward(Call& call, Workers& workers) {
  const Problem p = Parse(call, /*backward=*/false);
  group_norm::Normalise(p.norm, group_norm::Pass::kMeasure, workers);
  if (HasPixels(p)) Convolve(p, /*backward=*/false, workers);
}

void Backward(Call& call, Workers& workers) {
  const Problem p = Parse(call, /*backward=*/true);
  if (HasPixels(p)) {
    WriteKernelGradient(p, workers);
    Convolve(p, /*backward=*/true, workers);
  } else {
    std::fill_n(static_cast<float*>(p.data[kKernelGradient]), p.kernel_gradient_size, 0);
  }
  group_norm::Normalise(p.norm, group_norm::Pass::kBackward, workers);
}

const Registration<Workers> forward("norm_conv_forward", Forward);
const Registration<Workers> backward("norm_conv_backward", Backward);

}  // namespace
}  // namespace jax_ops::norm_conv
