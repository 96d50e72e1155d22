// Half a residual block on the CPU: GroupNorm, SiLU, dropout and a 3x3 convolution.
#include <algorithm>

#include "common/registry.h"
#include "group_norm/cpu.h"
#include "norm_conv/problem.h"
#include "winograd/cpu_passes.h"

namespace jax_ops::norm_conv {
namespace {

bool HasPixels(const conv::Problem& p) {
  return p.members.size() * p.down.inputs * p.across.inputs > 0;
}

void Forward(Call& call, Workers& workers) {
  Problem p = Parse(call, /*backward=*/false);
  p.conv.norm = &p.norm;
  group_norm::Normalise(p.norm, group_norm::Pass::kMeasure, workers);
  if (HasPixels(p.conv)) winograd::Convolve(p.conv, /*backward=*/false, workers);
}

void Backward(Call& call, Workers& workers) {
  Problem p = Parse(call, /*backward=*/true);
  p.conv.norm = &p.norm;
  if (HasPixels(p.conv)) {
    winograd::WriteKernelGradient(p.conv, workers);
    winograd::Convolve(p.conv, /*backward=*/true, workers);
  } else {
    auto* gradient = static_cast<float*>(p.conv.data[conv::kKernelGradient]);
    std::fill_n(gradient, p.conv.kernel_gradient_size, 0);
  }
  group_norm::Normalise(p.norm, group_norm::Pass::kBackward, workers);
}

const Registration<Workers> forward("norm_conv_forward", Forward);
const Registration<Workers> backward("norm_conv_backward", Backward);

}  // namespace
}  // namespace jax_ops::norm_conv
