// The CPU's GroupNorm + SiLU, for kernels that it is a part of.
#pragma once

#include "common/cpu/workers.h"
#include "group_norm/problem.h"

namespace jax_ops::group_norm {

// The backward pass may write dx over dy.
void Normalise(const Problem& p, Pass pass, Workers& workers);

}  // namespace jax_ops::group_norm
