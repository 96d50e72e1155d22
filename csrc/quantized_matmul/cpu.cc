// The CPU's handlers for products with packed weights.
#include "common/registry.h"
#include "quantized_matmul/cpu_passes.h"

namespace jax_ops::quantized_matmul {
namespace {

void Forward(Call& call, Workers& workers) {
  const Problem p = ParseForward(call);
  if (p.members.size() * p.rows.extent * p.panels.extent == 0) return;
  HasFewRows(p) ? MultiplyFewRows(p, workers) : MultiplyManyRows(p, workers);
}

void Backward(Call& call, Workers& workers) {
  const Problem p = ParseBackward(call);
  if (p.members.size() * p.rows.extent == 0) return;
  Require(p.panels.extent > 0, "there must be a panel");
  MultiplyByTranspose(p, workers);
}

const Registration<Workers> forward("quantized_matmul_forward", Forward);
const Registration<Workers> backward("quantized_matmul_backward", Backward);

}  // namespace
}  // namespace jax_ops::quantized_matmul
