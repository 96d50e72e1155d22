// Dropout on CUDA. A team of threads takes a piece of a run, and a thread the eight elements of one
// Philox counter at a time.
#include "common/cuda/packets.cuh"
#include "dropout/cuda_stream.cuh"
#include "dropout/problem.h"

namespace jax_ops::dropout {
namespace {

// A stretch of a run that starts on a counter. T is bool for the mask alone.
template <typename T>
struct Piece {
  const T* x;
  T* out;
  int begin, end;  // The elements that exist.
  uint64_t first_counter;
  uint32_t key[4];
  Effect<Wide<T>> effect;
};

template <bool kAligned, typename T>
JAX_OPS_DEVICE void DropPiece(const Piece<T>& piece, int team) {
  constexpr bool kMask = std::is_same_v<T, bool>;
  constexpr int kCount = Least(kPacket<T>, kDrawsPerCounter), kPackets = kDrawsPerCounter / kCount;
  // The counters whose elements a thread loads before it draws.
  constexpr int kInFlight = kAligned && !kMask ? 4 / kPackets : 1;
  const auto start_of = [](int counter, int part) {
    return counter * kDrawsPerCounter + part * kCount;
  };
  const int begin = kAligned ? 0 : piece.begin;
  const auto part_at = [&](int start) {
    return PartOf<kAligned, kCount>(start - begin, piece.end - begin);
  };
  JAX_OPS_NO_UNROLL
  for (int first = ThreadIndex() % team; start_of(first, 0) < piece.end;
       first += kInFlight * team) {
    Packet<T, kCount> packets[kInFlight * kPackets];
    if constexpr (!kMask) {
      JAX_OPS_UNROLL
      for (int item = 0; item < kInFlight * kPackets; ++item) {
        const int start = start_of(first + item / kPackets * team, item % kPackets);
        packets[item] = LoadPacket(piece.x + start, part_at(start));
      }
    }
    JAX_OPS_UNROLL
    for (int turn = 0; turn < kInFlight; ++turn) {
      const int counter = first + turn * team;
      if (start_of(counter, 0) >= piece.end) break;
      const Draws draws = Draw(piece.key, piece.first_counter + uint32_t(counter));
      JAX_OPS_UNROLL
      for (int part = 0; part < kPackets; ++part) {
        Packet<T, kCount>& packet = packets[turn * kPackets + part];
        const auto keeps = [&](int index) {
          return draws[part * kCount + index] >= piece.effect.threshold;
        };
        if constexpr (kMask) {
          JAX_OPS_UNROLL
          for (int index = 0; index < kCount; ++index) packet.at[index] = keeps(index);
        } else {
          auto values = WidenAll(packet);
          JAX_OPS_UNROLL
          for (int index = 0; index < kCount; ++index) {
            values.at[index] = keeps(index) ? values.at[index] * piece.effect.factor : 0;
          }
          packet = NarrowAll<T>(values);
        }
        const int start = start_of(counter, part);
        StorePacket(piece.out + start, packet, part_at(start));
      }
    }
  }
}

struct Plan {
  int team, piece_size;  // The latter in elements.
  int64_t pieces;        // In a run.
};

template <typename T>
__global__ void __launch_bounds__(kThreads, kLeastBlocks)
    Drop(const __grid_constant__ Problem p, Plan plan) {
  using A = Wide<T>;
  const uint64_t first_index = p.FirstIndex();
  const int64_t tasks = p.runs.size() * plan.pieces, teams = kThreads / plan.team;
  for (int64_t task = BlockIndex() * teams + ThreadIndex() / plan.team; task < tasks;
       task += GridSize() * teams) {
    const auto offsets = p.runs[task / plan.pieces];
    const uint64_t index = first_index + offsets[kIndex];
    const int64_t skipped = task % plan.pieces * plan.piece_size;
    const int64_t start = skipped - int64_t(index % kDrawsPerCounter);
    const A rate = static_cast<const A*>(p.rate)[offsets[kRate]];
    Piece<T> piece;
    piece.x = static_cast<const T*>(p.x) + offsets[kX] + start;
    piece.out = static_cast<T*>(p.out) + offsets[kOut] + start;
    piece.begin = Greatest(-start, 0);
    piece.end = Least(p.run_length - start, plan.piece_size);
    piece.first_counter = index / kDrawsPerCounter + skipped / kDrawsPerCounter;
    JAX_OPS_UNROLL
    for (int word = 0; word < 4; ++word) piece.key[word] = p.KeyWord(offsets[kKey], word);
    piece.effect =
        std::is_same_v<T, bool> ? Effect<A>{Threshold(rate), 1} : EffectOf(rate, p.upscale);
    const bool is_whole = piece.begin == 0 && piece.end % kDrawsPerCounter == 0;
    if (is_whole && IsAligned(piece.x) && IsAligned(piece.out)) {
      DropPiece<true>(piece, plan.team);
    } else {
      DropPiece<false>(piece, plan.team);
    }
  }
}

template <bool kMask>
void Run(Call& call, Stream& stream) {
  const Problem p = Parse(call, kMask);
  if (p.runs.size() * p.run_length == 0) return;
  // A run may start anywhere within a counter's draws, and only the device knows where.
  const int64_t counters = CeilDiv(p.run_length + kDrawsPerCounter - 1, kDrawsPerCounter);
  // Several counters for each thread repay its set-up, once there are enough to fill the card.
  const int64_t each =
      std::clamp<int64_t>(p.runs.size() * counters / (FullGrid() * kThreads), 2, 8);
  Plan plan;
  plan.team = PowerOfTwo(counters / each, kThreads);
  const int64_t in_piece =
      RoundUp(CeilDiv(counters, Greatest(counters / (plan.team * each), 1)), plan.team);
  plan.piece_size = in_piece * kDrawsPerCounter;
  plan.pieces = CeilDiv(counters, in_piece);
  const Grid grid = GridFor(p.runs.size() * plan.pieces * plan.team);
  // Given Launch<Drop<bool>> in a template, GCC 12 would never instantiate that kernel.
  const auto launch = [&]<typename T>() { Launch<Drop<T>>(stream, grid, p, plan); };
  if constexpr (kMask) {
    launch.template operator()<bool>();
  } else {
    WithFloatType(p.dtype, launch);
  }
}

const Registration<Stream> apply("dropout", Run<false>);
const Registration<Stream> mask("dropout_mask", Run<true>);

}  // namespace
}  // namespace jax_ops::dropout
