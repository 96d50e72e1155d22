// The buffers of a PrRoI call, checked. A member is a stack of images and a list of boxes on them.
#pragma once

#include "common/batch.h"
#include "common/call.h"
#include "prroi/geometry.h"

namespace jax_ops::prroi {

enum class Pass {
  kForward,      // x, rois -> pooled
  kBackward,     // rois, pooled (the cotangent) -> x (its gradient)
  kBoxBackward,  // x, rois, pooled (the cotangent) -> the gradient of rois
};

enum Buffer { kX, kRois, kPooled, kBoxGradient, kBuffers };

struct Problem {
  DType dtype;
  bool channels_first;
  BoxFormat format;
  int64_t boxes, height, width, channels;
  void *x, *pooled, *box_gradient;
  Batch<kBuffers> members;

  JAX_OPS_SHARED int64_t bins() const { return format.bins_down * format.bins_across; }
  JAX_OPS_SHARED int64_t image_size() const { return height * width * channels; }

  // `sums` are the derivatives by x1, y1, x2 and y2 in pixels. `offset` is that of the box's row.
  JAX_OPS_SHARED void WriteBoxGradient(int64_t offset, Box::Kind kind, const double* sums) const {
    // Edge -1 is the image index. Fixed bounds let CUDA keep `sums` in registers.
    for (int edge = -1; edge < 4; ++edge) {
      const int column = edge + format.columns - 4;
      if (column < 0) continue;
      double value = 0;
      if (edge >= 0 && kind == Box::kInvalid) value = NAN;
      if (edge >= 0 && kind == Box::kRegular) value = sums[edge] * format.spatial_scale;
      if (format.is_double) {
        static_cast<double*>(box_gradient)[offset + column] = value;
      } else {
        static_cast<float*>(box_gradient)[offset + column] = float(value);
      }
    }
  }
};

inline Problem Parse(Call& call, Pass pass) {
  const Tensor& x = pass == Pass::kBackward ? call.NextResult("dx") : call.NextOperand("x");
  x.OfFloatType().OfShape({kAny, kAny, kAny, kAny});
  const Tensor& rois = call.NextOperand("rois").OfShape({kAny, kAny});
  rois.OfType(WideOf(rois.dtype));
  const int64_t boxes = rois.shape[0], columns = rois.shape[1];
  Require(columns == 4 || columns == 5, "rois must have 4 or 5 columns");

  const bool first = call.attributes().Int("channels_first");
  const int64_t channels = x.shape[first ? 1 : 3];
  const int down = first ? 2 : 1, across = down + 1;
  const Tensor& pooled = pass == Pass::kForward ? call.NextResult("y") : call.NextOperand("dy");
  pooled.OfType(x.dtype).OfShape({boxes, first ? channels : kAny, kAny, first ? kAny : channels});
  Require(pooled.shape[down] > 0 && pooled.shape[across] > 0, "the output size must be positive");
  const Tensor& box_gradient = pass == Pass::kBoxBackward
                                   ? call.NextResult("drois").OfType(rois.dtype).OfShape(rois.shape)
                                   : rois;
  call.Finish();
  return {.dtype = x.dtype,
          .channels_first = first,
          .format = {.rois = rois.data,
                     .is_double = rois.dtype == DType::kFloat64,
                     .columns = int(columns),
                     .spatial_scale = call.attributes().Float("spatial_scale"),
                     .images = x.shape[0],
                     .bins_down = pooled.shape[down],
                     .bins_across = pooled.shape[across]},
          .boxes = boxes,
          .height = x.shape[down],
          .width = x.shape[across],
          .channels = channels,
          .x = x.data,
          .pooled = pooled.data,
          .box_gradient = box_gradient.data,
          .members = BatchOf(call, x, rois, pooled, box_gradient)};
}

}  // namespace jax_ops::prroi
