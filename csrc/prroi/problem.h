// The buffers of a PrRoI call, checked. A member is a stack of images and a list of boxes on them.
// A pyramid is one such problem for each level, with all the boxes in each.
#pragma once

#include <string>
#include <vector>

#include "common/batch.h"
#include "common/call.h"
#include "common/registry.h"
#include "prroi/geometry.h"

namespace jax_ops::prroi {

enum class Pass {
  kForward,      // x, rois -> pooled
  kBackward,     // rois, pooled (the cotangent) -> x (its gradient)
  kBoxBackward,  // x, rois, pooled (the cotangent) -> the gradient of rois
};

// A pyramid has several x, and rois with all six columns.
enum class Form { kOneMap, kPyramid };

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
    if (kind == Box::kElsewhere) return;
    // Edges -2 and -1 are the level and the image. Fixed bounds let CUDA keep `sums` in registers.
    for (int edge = -2; edge < 4; ++edge) {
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

inline std::vector<Problem> Parse(Call& call, Pass pass, Form form) {
  const Attributes& attributes = call.attributes();
  const bool pyramid = form == Form::kPyramid, first = attributes.Int("channels_first");
  const int64_t levels = pyramid ? attributes.Int("levels") : 1;
  Require(levels > 0, "a pyramid must have a level");
  std::vector<const Tensor*> maps;
  for (int64_t level = 0; level < levels; ++level) {
    maps.push_back(pass == Pass::kBackward ? &call.NextResult("dx") : &call.NextOperand("x"));
  }
  const Tensor& finest = maps[0]->OfFloatType().OfShape({kAny, kAny, kAny, kAny});
  const Tensor& rois = call.NextOperand("rois").OfShape({kAny, pyramid ? 6 : kAny});
  rois.OfType(WideOf(rois.dtype));
  const int64_t boxes = rois.shape[0], columns = rois.shape[1];
  Require(pyramid || columns == 4 || columns == 5, "rois must have 4 or 5 columns");

  const int64_t channels = finest.shape[first ? 1 : 3];
  const auto stack_of = [&](int64_t count) -> Shape {
    return {count, first ? channels : kAny, kAny, first ? kAny : channels};
  };
  const int down = first ? 2 : 1, across = down + 1;
  const Tensor& pooled = pass == Pass::kForward ? call.NextResult("y") : call.NextOperand("dy");
  pooled.OfType(finest.dtype).OfShape(stack_of(boxes));
  Require(pooled.shape[down] > 0 && pooled.shape[across] > 0, "the output size must be positive");
  const Tensor& box_gradient = pass == Pass::kBoxBackward
                                   ? call.NextResult("drois").OfType(rois.dtype).OfShape(rois.shape)
                                   : rois;
  call.Finish();

  std::vector<Problem> problems;
  for (int level = 0; level < levels; ++level) {
    const Tensor& x = maps[level]->OfType(finest.dtype).OfShape(stack_of(finest.shape[0]));
    const std::string scale = pyramid ? "spatial_scale_" + std::to_string(level) : "spatial_scale";
    problems.push_back({.dtype = x.dtype,
                        .channels_first = first,
                        .format = {.rois = rois.data,
                                   .is_double = rois.dtype == DType::kFloat64,
                                   .columns = int(columns),
                                   .level = level,
                                   .levels = int(levels),
                                   .spatial_scale = attributes.Float(scale),
                                   .shift = pyramid && attributes.Int("aligned") ? -0.5 : 0,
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
                        .members = BatchOf(call, x, rois, pooled, box_gradient)});
  }
  return problems;
}

// The kernel that runs `kRun(problem, device)` on each level.
template <Pass kPass, Form kForm, auto kRun, typename Device>
void OnEachLevel(Call& call, Device& device) {
  for (const Problem& problem : Parse(call, kPass, kForm)) kRun(problem, device);
}

// Registers the two kernels of a pass.
template <typename Device, Pass kPass, auto kRun>
struct BothForms {
  BothForms(const char* one_map, const char* pyramid) {
    Registration<Device>(one_map, OnEachLevel<kPass, Form::kOneMap, kRun, Device>);
    Registration<Device>(pyramid, OnEachLevel<kPass, Form::kPyramid, kRun, Device>);
  }
};

}  // namespace jax_ops::prroi
