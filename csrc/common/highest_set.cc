// CMake runs this program to build for this machine alone.
#include <cstdio>

#include "instruction_sets.h"

int main() { std::fputs(jax_ops::InstructionSets().back(), stdout); }
