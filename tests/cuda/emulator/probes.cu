// Kernels that test the emulator itself: planted faults, and bare matrix instructions.
#include "banks.h"
#include "common/cuda/packets.cuh"

namespace jax_ops {
namespace {

// In the order of FAULTS in test_emulator.py.
enum Fault {
  kNone,
  kMissingBarrier,
  kMissingWait,
  kUnwrittenResult,
  kMisalignedLoad,
  kDivergentBarrier,
  kDivergentShuffle,
  kTooMuchSharedMemory,
  kSharedOverrun,
  kGlobalOverrun,
  kUnlistedKernel,
};

// Reverses kThreads packets through shared memory.
__global__ void Reverse(const float* x, float* y, Fault fault) {
  const int own = 4 * ThreadIndex(), other = 4 * (kThreads - 1 - ThreadIndex());
  const bool last = other == 0;
  float* shared = reinterpret_cast<float*>(SharedMemory());
  CopyAsync(shared + own, x + own, true);
  CommitCopies();
  if (fault != kMissingWait) WaitForCopies<0>();
  if (fault == kDivergentShuffle && last) ShuffleXor(0, 1);
  if (fault != kMissingBarrier && !(fault == kDivergentBarrier && last)) SyncBlock();
  if (fault == kSharedOverrun && last) shared[own + 4] = 0;
  const auto packet =
      LoadAligned<Packet<float>>(shared + other + (fault == kMisalignedLoad && last));
  if (fault != kUnwrittenResult || !last) StoreAligned(y + own, packet);
  if (fault == kGlobalOverrun && last) y[own + 4] = 0;
  WaitForCopies<0>();
}

// No Launch names it, so it is never loaded.
__global__ void Unlisted(float* y) { y[ThreadIndex()] = 0; }

void RunReverse(Call& call, Stream& stream) {
  const float* x = call.NextOperand("x").OfShape({kThreads, 4}).As<float>();
  float* y = call.NextResult("y").OfShape({kThreads, 4}).As<float>();
  const Fault fault = Fault(call.attributes().Int("choice"));
  if (fault == kUnlistedKernel && !stream.is_rehearsal()) {
    return LaunchKernel(stream.handle(), Unlisted, 1, kThreads, 0, y);
  }
  const int shared_bytes = fault == kTooMuchSharedMemory ? 100 * 1024 : 16 * kThreads;
  Launch<Reverse>(stream, {1, kThreads, shared_bytes}, x, y, fault);
}

// Each lane has a's four registers, then b's two, and then the value that its sums start from.
template <typename S>
__global__ void Multiply(const uint32_t* in, uint32_t* out) {
  const uint32_t* own = in + 8 * Lane();
  const float start = std::bit_cast<float>(own[6]);
  float c[4] = {start, start, start, start};
  Mma<S>(c, {own[0], own[1], own[2], own[3]}, own[4], own[5]);
  StoreAligned(out + 4 * Lane(), c);
}

// Each lane points at its own first 16 bytes.
template <bool kTransposed>
__global__ void LoadRows(const uint32_t* in, uint32_t* out) {
  std::byte* row = SharedMemory() + 16 * Lane();
  memcpy(row, in + 8 * Lane(), 16);
  uint32_t registers[4];
  LoadMatrices<kTransposed>(registers, row);
  StoreAligned(out + 4 * Lane(), registers);
}

void RunInstruction(Call& call, Stream& stream) {
  const uint32_t* in = call.NextOperand("in").OfShape({kWarp, 8}).As<uint32_t>();
  uint32_t* out = call.NextResult("out").OfShape({kWarp, 4}).As<uint32_t>();
  const Grid warp = {1, kWarp, 16 * kWarp};
  switch (call.attributes().Int("choice")) {
    case 0:
      return Launch<Multiply<Float16>>(stream, warp, in, out);
    case 1:
      return Launch<Multiply<BFloat16>>(stream, warp, in, out);
    case 2:
      return Launch<Multiply<float>>(stream, warp, in, out);
    case 3:
      return Launch<LoadRows<false>>(stream, warp, in, out);
    default:
      return Launch<LoadRows<true>>(stream, warp, in, out);
  }
}

// One warp stores words, and loads packets, that lie `stride` of them apart.
__global__ void Stride(int stride) {
  StoreShared(SharedAt<int32_t>(0) + stride * Lane(), 0);
  LoadShared(SharedAt<Packet<int32_t>>(0) + stride * Lane());
}

// Gives the counts of phases and extra passes, and resets them. A `choice` runs Stride first.
void RunBanks(Call& call, Stream& stream) {
  uint32_t* counts = call.NextResult("counts").OfShape({2}).As<uint32_t>();
  const int stride = call.attributes().Int("choice");
  if (stride) Launch<Stride>(stream, {1, kWarp, 16 * kWarp * stride}, stride);
  counts[0] = emulator::phases.exchange(0);
  counts[1] = emulator::extra_passes.exchange(0);
}

const Registration<Stream> banks("probe_banks", RunBanks);
const Registration<Stream> reverse("probe_reverse", RunReverse);
const Registration<Stream> instruction("probe_instruction", RunInstruction);

}  // namespace
}  // namespace jax_ops
