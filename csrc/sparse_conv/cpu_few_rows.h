// Sparse convolution for a table of a few rows and small matrices. With so little work for each
// tap, packing its matrix and listing its pairs would take far longer than the products.
#pragma once

#include "common/cpu/workers.h"
#include "sparse_conv/problem.h"

namespace jax_ops::sparse_conv {

constexpr int64_t kMostFewRows = 128;

inline bool HasFewRows(const Problem& problem, Pass pass) {
  const int64_t products_of_tap = problem.y_rows * problem.x_channels * problem.y_channels;
  if (problem.y_rows <= 32 && products_of_tap <= 256) return true;
  // The packed matrices of so many taps would not stay in the cache.
  if (problem.taps >= 1024 && problem.y_rows <= kMostFewRows && products_of_tap <= 512) return true;
  // Few beside those of x, whose gradient is then nearly all zeros.
  return pass == Pass::kTransposed &&
         8 * problem.taps * products_of_tap <= problem.x_rows * problem.x_channels;
}

void RunOnFewRows(const Problem& problem, Pass pass, Workers& workers);

}  // namespace jax_ops::sparse_conv
