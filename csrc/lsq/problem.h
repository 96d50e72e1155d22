// The buffers of an LSQ call, checked and viewed as (members, outer, channels, inner).
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::lsq {

// In the order of CONVENTIONS in _lsq.py.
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
  Batch<kBuffers> members;
  // Only with slots for elements may several adjacent members add to the same sums.
  bool has_element_slots;
  int64_t sharing;
  int64_t outer, channels, inner;
  Offsets<kBuffers> channel_stride;

  // A table of parameters by column pays only if runs are short and several rows reuse it.
  bool HasLongRuns() const { return channels == 1 || inner >= (outer < 8 ? 4 * outer : 128); }
};

// The forward pass has no dy and no sums.
inline Problem Parse(Call& call, bool backward) {
  const Tensor& x = call.NextOperand("x").OfFloatType().OfScalars();
  const DType wide = WideOf(x.dtype);
  const Tensor& scale = call.NextOperand("scale").OfType(wide).OfScalars();
  const Tensor& zero_point = call.NextOperand("zero_point").OfType(wide).OfScalars();
  const Tensor& dy = backward ? call.NextOperand("dy").OfType(x.dtype).OfScalars() : x;
  const Tensor& out = call.NextResult(backward ? "dx" : "y").OfType(x.dtype).OfScalars();
  const Tensor& sums = backward ? call.NextSum("sums").OfType(wide).OfShape({2}) : scale;
  call.Finish();
  const int64_t convention = call.attributes().Int("convention");
  Require(0 <= convention && convention <= 2, "convention must be 0, 1 or 2");
  const int64_t low = call.attributes().Int("qmin"), high = call.attributes().Int("qmax");
  Require(low < high, "qmin must be below qmax");

  auto members = BatchOf(call, x, dy, out, scale, zero_point, sums);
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
  const int64_t sharing = backward ? members.GroupBySharing(kSums) : 1;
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
          .sums = backward ? sums.data : nullptr,
          .sums_size = backward ? sums.size : 0,
          .members = members,
          .has_element_slots = sums.has_element_slots,
          .sharing = sharing,
          .outer = outer.extent,
          .channels = channels.extent,
          .inner = inner.extent,
          .channel_stride = channels.stride};
}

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
