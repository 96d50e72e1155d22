// A CUDA device on the host: one fiber for each thread, one block at a time.
//
// Blocks, warps and lanes run in a random order seeded by JAX_OPS_EMULATOR_SEED. A warp runs as far
// as it can before the next one starts, so a missing barrier shows as a wrong result.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace jax_ops::emulator {

constexpr int kLanes = 32;
// Uninitialised memory holds this, which reads as NaN or as -1.
constexpr int kPoison = 0xff;

struct Place {
  int thread, block, blocks;
  std::byte* shared;
  bool is_ampere;
};
const Place& Here();

// False under JAX_OPS_EMULATOR_SM=75, which takes away what a T4 lacks.
bool PosesAsAmpere();

// JAX_OPS_EMULATOR_MULTIPROCESSORS, or else 2: so few that small problems take grid-stride loops,
// and only the smallest are split.
int Multiprocessors();

// Throws std::runtime_error unless LoadKernel has had this kernel. A card would load it now, and
// might deadlock.
void CheckLoaded(const void* entry);

// Throws std::runtime_error if the launch exceeds a limit or a thread faults.
void RunGrid(int blocks, int threads, int shared_bytes, const std::function<void()>& kernel);

// The rest is for a running thread.

[[noreturn]] void Fault(const char* cause);
void CheckAligned(const void* address, size_t bytes);
// Checks an access to shared memory. Under JAX_OPS_EMULATOR_BANKS it counts its conflicts too, and
// then takes the place that it is called from for the instruction.
void AccessShared(const void* address, size_t bytes);

void Barrier();

// Waits for all lanes of the warp to come with the same `operation`, which then runs once with
// every lane's `data`.
using WarpOperation = void (*)(void* const* data);
void Rendezvous(WarpOperation operation, void* data);

// A copy poisons its target at once, and reads its source only when it is waited for. A null source
// stands for zeros.
void StartCopy(void* to, const void* from);
void CommitCopies();
void WaitForCopies(int pending_groups);

}  // namespace jax_ops::emulator
