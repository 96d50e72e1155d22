// A window that slides along one side of an image, as in a convolution or a pooling.
#pragma once

#include <algorithm>
#include <string>

#include "common/call.h"

namespace jax_ops {

struct WindowSide {
  int64_t inputs, outputs, taps;
  int64_t stride, dilation, before;  // `before` is the padding, which may be negative.

  // It may lie outside the image.
  int64_t InputOf(int64_t output, int64_t tap) const {
    return output * stride + tap * dilation - before;
  }
  bool Has(int64_t input) const { return 0 <= input && input < inputs; }

  // The first output whose tap reads `input` or a later one.
  int64_t FirstOutputFrom(int64_t input, int64_t tap) const {
    const int64_t distance = std::max<int64_t>(input - InputOf(0, tap), 0);
    return std::min(CeilDiv(distance, stride), outputs);
  }
};

// From the attributes whose names end in `side`. Whatever is read outside the image is padding, so
// any number of outputs is safe.
inline WindowSide ParseSide(const Attributes& attributes, const std::string& side, int64_t inputs,
                            int64_t outputs) {
  const auto read = [&](const char* name, int64_t least) {
    const int64_t value = attributes.Int(name + side);
    Require(least <= value && value < INT32_MAX,
            "a window's size, step or padding is out of range");
    return value;
  };
  return {inputs,
          outputs,
          read("taps_", 1),
          read("stride_", 1),
          read("dilation_", 1),
          read("before_", -INT32_MAX)};
}

}  // namespace jax_ops
