// Questions to the CUDA driver. The emulator has none of these.
#pragma once

#include <string>
#include <utility>

namespace jax_ops {

// As 1000 * major + 10 * minor. The driver's is the latest CUDA that it supports, or 0 without one.
int DriverVersion();
int RuntimeVersion();

// Has the driver load a kernel of this build on a card. Gives CUDA's name of the outcome, such as
// "cudaSuccess", and its description.
std::pair<std::string, std::string> TryCard(int ordinal);

}  // namespace jax_ops
