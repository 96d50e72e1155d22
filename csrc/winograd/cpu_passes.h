// A 3x3 convolution of stride 1 and its two gradients. Each may regroup the members of its own copy
// of the problem.
#pragma once

#include "common/cpu/workers.h"
#include "conv/problem.h"

namespace jax_ops::winograd {

using conv::Problem;

// Writes y or, going backward, the gradient of x or of its activation.
void Convolve(Problem p, bool backward, Workers& workers);

void WriteKernelGradient(Problem p, Workers& workers);

// Nanoseconds for one tile.
inline double TileCost(const Problem& p) { return 0.7 * (p.x_channels + 16) * (p.y_channels + 16); }

}  // namespace jax_ops::winograd
