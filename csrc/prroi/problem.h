// The buffers of a call of PrRoI or RoIAlign, checked. A member is a stack of images and a list of
// boxes on them. A pyramid is one such problem for each level, with all the boxes in each.
#pragma once

#include <string>
#include <vector>

#include "common/batch.h"
#include "common/call.h"
#include "common/registry.h"
#include "prroi/integral.h"
#include "prroi/samples.h"

namespace jax_ops::prroi {

enum class Pass {
  kForward,       // x, rois -> pooled
  kBackward,      // rois, pooled (the cotangent) -> x (its gradient)
  kBoxBackward,   // x, rois, pooled (the cotangent) -> the gradient of rois
  kBothBackward,  // x, rois, pooled (the cotangent) -> the gradients of x and rois; only on the CPU
};

constexpr bool GivesMapGradient(Pass pass) {
  return pass == Pass::kBackward || pass == Pass::kBothBackward;
}
constexpr bool GivesBoxGradient(Pass pass) {
  return pass == Pass::kBoxBackward || pass == Pass::kBothBackward;
}

// A pyramid has several x, and rois with all six columns. RoIAlign always takes one.
enum class Form { kOneMap, kPyramid, kRoiAlign };

enum Buffer { kX, kRois, kPooled, kBoxGradient, kMapGradient, kBuffers };

struct Problem {
  DType dtype;
  bool channels_first;
  BoxFormat format;
  int64_t boxes, height, width, channels;
  void *x, *map_gradient, *pooled, *box_gradient;
  Batch<kBuffers> members;

  JAX_OPS_SHARED int64_t bins() const { return format.bins_down * format.bins_across; }
  JAX_OPS_SHARED int64_t image_size() const { return height * width * channels; }

  // Gives visit(side), for an `Integral` or for `Samples`.
  template <typename Visit>
  JAX_OPS_SHARED auto WithSide(Edges edges, int64_t bins, int64_t size, Visit visit) const {
    if (format.is_sampled) return visit(Samples(edges, bins, size));
    return visit(Integral(edges.low, edges.high, bins, size));
  }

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
  const bool pyramid = form != Form::kOneMap, first = attributes.Int("channels_first");
  const int64_t levels = pyramid ? attributes.Int("levels") : 1;
  Require(levels > 0, "a pyramid must have a level");
  const int64_t sampling_ratio = form == Form::kRoiAlign ? attributes.Int("sampling_ratio") : 0;
  Require(sampling_ratio >= 0, "the sampling ratio must not be negative");
  std::vector<const Tensor*> maps, gradients;
  for (int64_t level = 0; level < levels; ++level) {
    if (GivesMapGradient(pass)) gradients.push_back(&call.NextResult("dx"));
    maps.push_back(pass == Pass::kBackward ? gradients.back() : &call.NextOperand("x"));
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
  const Tensor& box_gradient = GivesBoxGradient(pass)
                                   ? call.NextResult("drois").OfType(rois.dtype).OfShape(rois.shape)
                                   : rois;
  call.Finish();

  std::vector<Problem> problems;
  for (int level = 0; level < levels; ++level) {
    const Tensor& x = maps[level]->OfType(finest.dtype).OfShape(stack_of(finest.shape[0]));
    const Tensor& dx = gradients.empty() ? x : gradients[level]->OfType(x.dtype).OfShape(x.shape);
    const std::string scale = pyramid ? "spatial_scale_" + std::to_string(level) : "spatial_scale";
    problems.push_back({.dtype = x.dtype,
                        .channels_first = first,
                        .format = {.rois = rois.data,
                                   .is_double = rois.dtype == DType::kFloat64,
                                   .columns = int(columns),
                                   .level = level,
                                   .levels = int(levels),
                                   .spatial_scale = attributes.Float(scale),
                                   .aligned = pyramid && attributes.Int("aligned"),
                                   .is_sampled = form == Form::kRoiAlign,
                                   .sampling_ratio = sampling_ratio,
                                   .images = x.shape[0],
                                   .bins_down = pooled.shape[down],
                                   .bins_across = pooled.shape[across]},
                        .boxes = boxes,
                        .height = x.shape[down],
                        .width = x.shape[across],
                        .channels = channels,
                        .x = x.data,
                        .map_gradient = dx.data,
                        .pooled = pooled.data,
                        .box_gradient = box_gradient.data,
                        .members = BatchOf(call, x, rois, pooled, box_gradient, dx)});
  }
  return problems;
}

// The kernel that runs `kRun(problem, device)` on each level.
template <Pass kPass, Form kForm, auto kRun, typename Device>
void OnEachLevel(Call& call, Device& device) {
  for (const Problem& problem : Parse(call, kPass, kForm)) kRun(problem, device);
}

// Registers a pass's kernel for each form.
template <typename Device, Pass kPass, auto kRun>
struct AllForms {
  AllForms(const char* one_map, const char* pyramid, const char* roi_align) {
    Registration<Device>(one_map, OnEachLevel<kPass, Form::kOneMap, kRun, Device>);
    Registration<Device>(pyramid, OnEachLevel<kPass, Form::kPyramid, kRun, Device>);
    Registration<Device>(roi_align, OnEachLevel<kPass, Form::kRoiAlign, kRun, Device>);
  }
};

}  // namespace jax_ops::prroi
