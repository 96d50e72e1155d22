// The buffers of an LSQ call, checked and viewed as (members, outer, channels, inner).
#pragma once

#include <numeric>
#include <vector>

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::lsq {

// In the order of CONVENTIONS in jax_ops/_ops/lsq/op.py.
enum class Convention { kLsq, kMegEngine, kTorch };

enum Buffer { kX, kDy, kOut, kScale, kZeroPoint, kSums, kBuffers };

// Every axis of x is a batch axis. The innermost ones become the three below, and the parameters
// change along `channels` alone.
struct Problem {
  DType dtype;
  Convention convention;
  double low, high;
  bool codes;
  const void *x, *dy, *scale, *zero_point;  // The parameters have x's wide type.
  void* out;                                // y, or dx.
  void* sums;                               // Pairs: the sums of dy * e and of dy outside.
  int64_t sums_size;
  bool has_spare_sums;  // Whether the sums must be cleared, since some get no term.
  Batch<kBuffers> members;
  int64_t member_unit;  // Every member of x starts at a multiple of it.
  // Only with slots for elements may several adjacent members add to the same sums.
  bool has_element_slots;
  int64_t sharing;
  int64_t outer, channels, inner;
  Offsets<kBuffers> channel_stride;

  // A table of parameters by column pays only if runs are short and several rows reuse it.
  bool HasLongRuns() const { return channels == 1 || inner >= (outer < 8 ? 4 * outer : 128); }
};

// A call's buffers, in the order of `Buffer`. The forward pass has no dy and no sums.
struct Operands {
  Tensor of[kBuffers];
  bool backward;
};

inline Problem ProblemOf(const Call& call, const Shape& extents, const Operands& operands) {
  const int64_t convention = call.attributes().Int("convention");
  Require(0 <= convention && convention <= 2, "convention must be 0, 1 or 2");
  const int64_t low = call.attributes().Int("qmin"), high = call.attributes().Int("qmax");
  Require(low < high, "qmin must be below qmax");

  const auto& [x, dy, out, scale, zero_point, sums] = operands.of;
  Batch<kBuffers> members(extents, {&x.strides, &dy.strides, &out.strides, &scale.strides,
                                    &zero_point.strides, &sums.strides});
  const auto pop = [&](int64_t dense_stride, bool same_parameters) {
    return members.PopIf([=](const Offsets<kBuffers>& stride) {
      return stride[kX] == dense_stride && stride[kDy] == dense_stride &&
             stride[kOut] == dense_stride &&
             same_parameters == !(stride[kScale] || stride[kZeroPoint] || stride[kSums]);
    });
  };
  const auto inner = pop(1, true);
  const auto channels = pop(inner.extent, false);
  const auto outer = pop(inner.extent * channels.extent, true);
  const int64_t sharing = operands.backward ? members.GroupBySharing(kSums) : 1;
  const int64_t sums_size = operands.backward ? sums.size : 0;
  const int64_t member_size = outer.extent * channels.extent * inner.extent;
  const int64_t groups = member_size ? members.size() * channels.extent : 0;
  return {.dtype = x.dtype,
          .convention = Convention(convention),
          .low = double(low),
          .high = double(high),
          .codes = call.attributes().Int("codes") != 0,
          .x = x.data,
          .dy = dy.data,
          .scale = scale.data,
          .zero_point = zero_point.data,
          .out = out.data,
          .sums = operands.backward ? sums.data : nullptr,
          .sums_size = sums_size,
          .has_spare_sums = sums.has_element_slots || sums_size > 2 * groups,
          .members = members,
          .member_unit = member_size,
          .has_element_slots = sums.has_element_slots,
          .sharing = sharing,
          .outer = outer.extent,
          .channels = channels.extent,
          .inner = inner.extent,
          .channel_stride = channels.stride};
}

// The parameters broadcast to x.
inline std::vector<Problem> Parse(Call& call, bool backward) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfScalars();
  const DType wide = WideOf(x.dtype);
  const Tensor& scale = call.NextOperand("scale").OfType(wide).OfScalars();
  const Tensor& zero_point = call.NextOperand("zero_point").OfType(wide).OfScalars();
  const Tensor& dy = backward ? call.NextOperand("dy").OfType(x.dtype).OfScalars() : x;
  const Tensor& out = call.NextResult(backward ? "dx" : "y").OfType(x.dtype).OfScalars();
  const Tensor& sums = backward ? call.NextSum("sums").OfType(wide).OfShape({2}) : scale;
  call.Finish();
  return {ProblemOf(call, call.batch(), {{x, dy, out, scale, zero_point, sums}, backward})};
}

// A member of x is (length, rest), and its parameters are (blocks, rest). The last block may be
// short, so no view has an axis for the blocks. The whole ones are one problem, and it is another.
inline std::vector<Problem> ParseBlocks(Call& call, bool backward) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfShape({kAny, kAny});
  const int64_t length = x.shape[0], rest = x.shape[1], size = call.attributes().Int("block_size");
  Require(0 < size && size <= length, "block_size must be from 1 to the length of the axis");
  const int64_t blocks = CeilDiv(length, size);
  const DType wide = WideOf(x.dtype);
  const Tensor& scale = call.NextOperand("scale").OfType(wide).OfShape({blocks, rest});
  const Tensor& zero_point = call.NextOperand("zero_point").OfType(wide).OfShape({blocks, rest});
  const Tensor& dy = backward ? call.NextOperand("dy").OfType(x.dtype).OfShape(x.shape) : x;
  const Tensor& out = call.NextResult(backward ? "dx" : "y").OfType(x.dtype).OfShape(x.shape);
  const Tensor& sums =
      backward ? call.NextResult("sums").OfType(wide).OfShape({blocks, rest, 2}) : scale;
  call.Finish();

  std::vector<Problem> problems;
  const auto add = [&](int64_t first_block, int64_t count, int64_t block_length) {
    if (out.size == 0 || block_length == 0) return;
    Operands operands{{x, dy, out, scale, zero_point, sums}, backward};
    for (int buffer = 0; buffer < kBuffers; ++buffer) {
      Tensor& tensor = operands.of[buffer];
      const int64_t step = buffer == kSums && backward ? 2 : 1;
      // From block to block, within a block, and along the rest.
      const Shape strides =
          buffer <= kOut ? Shape{size * rest, rest, 1} : Shape{step * rest, 0, step};
      tensor.strides.insert(tensor.strides.end(), strides.begin(), strides.end());
      WithFloatType(tensor.dtype,
                    [&]<typename T>() { tensor.data = tensor.As<T>() + first_block * strides[0]; });
    }
    Shape extents = call.batch();
    extents.insert(extents.end(), {count, block_length, rest});
    Problem& problem = problems.emplace_back(ProblemOf(call, extents, operands));
    problem.has_spare_sums = false;  // They are the other problem's.
    problem.member_unit = std::gcd(length, size) * rest;
  };
  add(0, length / size, size);
  add(length / size, 1, length % size);
  return problems;
}

using Parser = std::vector<Problem> (*)(Call& call, bool backward);

// Calls body.template operator()<T, kConvention>() for the problem's dtype and convention.
template <typename Body>
void Specialise(const Problem& problem, Body&& body) {
  WithFloatType(problem.dtype, [&]<typename T>() {
    switch (problem.convention) {
      case Convention::kLsq:
        return body.template operator()<T, Convention::kLsq>();
      case Convention::kMegEngine:
        return body.template operator()<T, Convention::kMegEngine>();
      case Convention::kTorch:
        return body.template operator()<T, Convention::kTorch>();
    }
  });
}

}  // namespace jax_ops::lsq
