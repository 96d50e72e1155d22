// The buffers of a sparse convolution, checked. The three kernels are the derivatives of
//   sum over i and k of  x[table[i, k]] @ weight[k] @ y[i]
// by y, x and weight, so each writes one of those and reads the other two.
#pragma once

#include "common/batch.h"
#include "common/call.h"

namespace jax_ops::sparse_conv {

enum class Pass { kForward, kTransposed, kWeightGradient };

// In narrow groups, every array of numbers has a further last axis, over the groups. A row is then
// some planes, each with one channel of every group.
enum class Form { kDense, kNarrow };

enum Buffer { kX, kWeight, kY, kTable, kBias, kBiased, kBuffers };

struct Problem {
  DType dtype, weight_dtype;  // The weight has `dtype`, or its wide type; its gradient the latter.
  int64_t x_rows, y_rows, taps, x_channels, y_channels;  // The channels of all groups together.
  int64_t groups;
  // Whether table[i, k] = j exactly when table[j, taps - 1 - k] = i.
  bool symmetric;
  bool exact;  // Whether float32 operands must not be rounded to TF32.
  void *x, *weight, *y;
  int64_t x_size, weight_size, y_size;  // Of the whole buffers.
  const int32_t* table;
  // Null, or the bias in the wide type and the rows of the result that get it.
  const void* bias;
  const bool* biased;
  Batch<kBuffers> members;

  JAX_OPS_SHARED bool IsRow(int32_t entry) const { return uint64_t(entry) < uint64_t(x_rows); }
};

inline Problem Parse(Call& call, Pass pass, Form form = Form::kDense) {
  const auto next = [&](Pass writer, const char* name) -> const Tensor& {
    return pass == writer ? call.NextResult(name) : call.NextOperand(name);
  };
  const bool narrow = form == Form::kNarrow;
  const Tensor& x = next(Pass::kTransposed, "x").OfFloatType().OfShape(Shape(2 + narrow, kAny));
  const int64_t groups = narrow ? x.shape[2] : 1;
  Require(!narrow || (groups > 0 && groups % 8 == 0), "the groups must be a multiple of 8");
  const auto grouped = [&](Shape shape) {
    if (narrow) shape.push_back(groups);
    return shape;
  };
  const Tensor& weight =
      next(Pass::kWeightGradient, "weight").OfShape(grouped({kAny, x.shape[1], kAny}));
  if (narrow || pass == Pass::kWeightGradient || weight.dtype != x.dtype) {
    weight.OfType(WideOf(x.dtype));
  }
  const Tensor& y =
      next(Pass::kForward, "y").OfType(x.dtype).OfShape(grouped({kAny, weight.shape[2]}));
  const Tensor& table =
      call.NextOperand("table").OfType(DType::kInt32).OfShape({y.shape[0], weight.shape[0]});
  Require(y.shape[0] <= INT32_MAX, "the table must have fewer than 2^31 rows");
  const bool symmetric = call.attributes().Int("symmetric");
  Require(!symmetric || x.shape[0] == y.shape[0], "a symmetric table must have as many rows as x");

  const bool has_bias = pass != Pass::kWeightGradient && call.attributes().Int("has_bias");
  const Shape& result = (pass == Pass::kForward ? y : x).shape;
  const Tensor& bias =
      has_bias ? call.NextOperand("bias").OfType(WideOf(x.dtype)).OfShape(grouped({result[1]})) : x;
  const Tensor& biased =
      has_bias ? call.NextOperand("biased").OfType(DType::kBool).OfShape({result[0]}) : x;
  call.Finish();
  return {.dtype = x.dtype,
          .weight_dtype = weight.dtype,
          .x_rows = x.shape[0],
          .y_rows = y.shape[0],
          .taps = weight.shape[0],
          .x_channels = x.shape[1] * groups,
          .y_channels = y.shape[1] * groups,
          .groups = groups,
          .symmetric = symmetric,
          .exact = call.attributes().Int("exact") != 0,
          .x = x.data,
          .weight = weight.data,
          .y = y.data,
          .x_size = x.size,
          .weight_size = weight.size,
          .y_size = y.size,
          .table = table.As<int32_t>(),
          .bias = has_bias ? bias.data : nullptr,
          .biased = has_bias ? biased.As<bool>() : nullptr,
          .members = BatchOf(call, x, weight, y, table, bias, biased)};
}

// y[i] = the sum over k of weight[i, k] * x[table[i, k]], or its transpose.
inline Problem ParseBlend(Call& call, bool transposed) {
  const Tensor& x = transposed ? call.NextResult("x") : call.NextOperand("x");
  x.OfFloatType().OfShape({kAny, kAny});
  const Tensor& y = transposed ? call.NextOperand("y") : call.NextResult("y");
  y.OfType(x.dtype).OfShape({kAny, x.shape[1]});
  const Tensor& weight =
      call.NextOperand("weight").OfType(WideOf(x.dtype)).OfShape({y.shape[0], kAny});
  const Tensor& table = call.NextOperand("table").OfType(DType::kInt32).OfShape(weight.shape);
  Require(y.shape[0] <= INT32_MAX, "the table must have fewer than 2^31 rows");
  call.Finish();
  Problem p = {};
  p.dtype = x.dtype;
  p.x_rows = x.shape[0], p.y_rows = y.shape[0], p.taps = table.shape[1], p.x_channels = x.shape[1];
  p.x = x.data, p.y = y.data, p.weight = weight.data, p.table = table.As<int32_t>();
  p.members = BatchOf(call, x, weight, y, table, x, x);
  return p;
}

}  // namespace jax_ops::sparse_conv
