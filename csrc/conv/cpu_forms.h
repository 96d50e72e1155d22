// The forms of a convolution beside Winograd's. None of the images is empty, and each may regroup
// the members of its own copy of the problem.
#pragma once

#include "common/cpu/workers.h"
#include "conv/problem.h"

namespace jax_ops::conv {

// Any convolution, as matrix products.
void ConvolveDirectly(Problem p, bool transposed, Workers& workers);
void SumKernelGradientDirectly(Problem p, Workers& workers);

// Where every group has one channel of x and one of y.
void ConvolveDepthwise(const Problem& p, bool transposed, Workers& workers);
void SumDepthwiseGradient(Problem p, Workers& workers);

// The transpose of a convolution without groups, whose x has too few channels to fill a vector.
void SpreadOntoFewChannels(const Problem& p, Workers& workers);

// Nanoseconds for one product in a full register tile.
constexpr double kProductCost = 0.02;

}  // namespace jax_ops::conv
