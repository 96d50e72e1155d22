// The buffers of a product with packed weights, checked.
//
// A weight's columns come in panels of 16. In a panel, each column has a 32-bit word for every few
// features, with the first one's code in its lowest bits. Each block of features starts a new word,
// and has a step in each column. A "slot" is a place for a code: a block's last word may have spare
// ones, which hold zero.
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::quantized_matmul {

constexpr int kPanelColumns = 16;

// In the backward pass, x and y stand for their gradients.
enum Buffer { kX, kWords, kSteps, kY, kBuffers };

struct Problem {
  DType dtype;
  int bits;
  int64_t features, block_size, blocks;
  int64_t words, words_per_block;  // In each column.
  void* x;
  const uint32_t* codes;
  const float* steps;
  void* y;
  // Both are batch axes, so that XLA may shard them. Rows share the weights, and panels share x.
  Batch<kBuffers>::Axis rows, panels;
  Batch<kBuffers> members;

  JAX_OPS_SHARED int codes_per_word() const { return 32 / bits; }
  JAX_OPS_SHARED int64_t slots() const { return words * codes_per_word(); }
  JAX_OPS_SHARED int64_t columns() const { return panels.extent * kPanelColumns; }
};

// Calls body.template operator()<kBits>().
template <typename Body>
void WithBits(int bits, Body&& body) {
  if (bits == 2) return body.template operator()<2>();
  if (bits == 4) return body.template operator()<4>();
  body.template operator()<8>();
}

inline Problem Describe(Call& call, const Tensor& x, const Tensor& y) {
  const int64_t bits = call.attributes().Int("bits"), block = call.attributes().Int("block_size");
  const int64_t features = x.OfFloatType().OfShape({kAny}).shape[0];
  Require(bits == 2 || bits == 4 || bits == 8, "bits must be 2, 4 or 8");
  Require(features == call.attributes().Int("features"), "x must have the weight's features");
  Require(0 < block && block <= features, "block_size must be from 1 to the number of features");
  const int64_t blocks = CeilDiv(features, block), words_per_block = CeilDiv(block, 32 / bits);
  const int64_t words = features / block * words_per_block + CeilDiv(features % block, 32 / bits);
  const Tensor& codes =
      call.NextOperand("words").OfType(DType::kUint32).OfShape({words, kPanelColumns});
  const Tensor& steps =
      call.NextOperand("steps").OfType(DType::kFloat32).OfShape({blocks, kPanelColumns});
  y.OfType(x.dtype).OfShape({kPanelColumns});
  call.Finish();
  Batch<kBuffers> members = BatchOf(call, x, codes, steps, y);
  const auto panels = members.PopIf(
      [](const auto& stride) { return stride[kX] == 0 && stride[kY] == kPanelColumns; });
  const auto rows =
      members.PopIf([](const auto& stride) { return stride[kWords] == 0 && stride[kSteps] == 0; });
  return {.dtype = x.dtype,
          .bits = int(bits),
          .features = features,
          .block_size = block,
          .blocks = blocks,
          .words = words,
          .words_per_block = words_per_block,
          .x = x.data,
          .codes = codes.As<uint32_t>(),
          .steps = steps.As<float>(),
          .y = y.data,
          .rows = rows,
          .panels = panels,
          .members = members};
}

inline Problem ParseForward(Call& call) {
  const Tensor& x = call.NextOperand("x");
  return Describe(call, x, call.NextResult("y"));
}

inline Problem ParseBackward(Call& call) {
  const Tensor& dx = call.NextSum("dx");
  const Problem p = Describe(call, dx, call.NextOperand("dy"));
  Require(dx.size == p.members.size() * p.rows.extent * p.features,
          "dx must be summed over the panels, and over nothing else");
  return p;
}

}  // namespace jax_ops::quantized_matmul
