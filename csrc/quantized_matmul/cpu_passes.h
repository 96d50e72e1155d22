// The ways in which the CPU multiplies by packed weights.
#pragma once

#include "common/cpu/workers.h"
#include "quantized_matmul/problem.h"

namespace jax_ops::quantized_matmul {

// Whether decoding the weights in registers, again for every few rows, beats unpacking them once.
bool HasFewRows(const Problem& p);
void MultiplyFewRows(const Problem& p, Workers& workers);

void MultiplyManyRows(const Problem& p, Workers& workers);
void MultiplyByTranspose(const Problem& p, Workers& workers);

}  // namespace jax_ops::quantized_matmul
