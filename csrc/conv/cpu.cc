// Convolution of images on the CPU. Each call takes the form that suits its shapes.
#include "common/cpu/simd.h"
#include "common/registry.h"
#include "conv/cpu_forms.h"
#include "winograd/cpu_passes.h"

namespace jax_ops::conv {
namespace {

bool IsDepthwise(const Problem& p) {
  return p.groups > 1 && p.groups == p.x_channels && p.groups == p.y_channels;
}

// Its transforms need enough channels to repay them, and its tiles must not hang far over the edge.
bool SuitsWinograd(const Call& call, const Problem& p, bool transposed) {
  const auto is_plain = [](const WindowSide& side) {
    return side.taps == 3 && side.stride == 1 && side.dilation == 1;
  };
  const Image out = p.Result(transposed);
  const int64_t covered = RoundUp(out.height, 4) * RoundUp(out.width, 4);
  return !call.attributes().Int("exact") && is_plain(p.down) && is_plain(p.across) &&
         p.groups == 1 && p.Source(transposed).channels >= 16 &&
         covered < 3 * out.height * out.width;
}

template <Pass kPass>
void Convolve(Call& call, Workers& workers) {
  constexpr bool kTransposed = kPass == Pass::kTransposed;
  const Problem p = Parse(call, kPass);
  const Image out = p.Result(kTransposed);
  if (p.members.size() * out.height * out.width * out.channels == 0) return;
  if (IsDepthwise(p)) return ConvolveDepthwise(p, kTransposed, workers);
  if (SuitsWinograd(call, p, kTransposed)) return winograd::Convolve(p, kTransposed, workers);
  const bool has_few_channels = p.groups == 1 && p.x_channels <= kLanes<float> / 2;
  if (kTransposed && has_few_channels && p.across.taps > 1 && p.kernel_size() > 0) {
    return SpreadOntoFewChannels(p, workers);
  }
  ConvolveDirectly(p, kTransposed, workers);
}

void SumKernelGradient(Call& call, Workers& workers) {
  const Problem p = Parse(call, Pass::kKernelGradient);
  if (p.members.size() * p.down.outputs * p.across.outputs * p.kernel_size() == 0) {
    std::fill_n(static_cast<float*>(p.data[kKernelGradient]), p.kernel_gradient_size, 0);
  } else if (IsDepthwise(p)) {
    SumDepthwiseGradient(p, workers);
  } else if (SuitsWinograd(call, p, /*transposed=*/false)) {
    winograd::WriteKernelGradient(p, workers);
  } else {
    SumKernelGradientDirectly(p, workers);
  }
}

const Registration<Workers> forward("conv_forward", Convolve<Pass::kForward>);
const Registration<Workers> transposed("conv_transposed", Convolve<Pass::kTransposed>);
const Registration<Workers> gradient("conv_kernel_gradient", SumKernelGradient);

}  // namespace
}  // namespace jax_ops::conv
