// One call of a kernel, free of XLA's types: its buffers and attributes, and checks on them.
//
// Every buffer is a batch of "members". The leading axes, which come from vmap and from the axes
// that an op may be sharded along, are the same for the whole call; the rest is a member's shape.
// A buffer that is shared along a batch axis has stride 0 there.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/dtypes.h"

namespace jax_ops {

using Shape = std::vector<int64_t>;

// In an expected shape, an axis of any size.
constexpr int64_t kAny = -1;

struct Tensor {
  void* data;
  DType dtype;
  Shape shape;    // Of one member.
  Shape strides;  // In elements, one for each batch axis.
  int64_t size;   // Elements in the whole buffer.
  const char* name = "";
  bool has_element_slots = false;  // Only in stored programs; call.cc explains them.

  template <typename T>
  T* As() const {
    return static_cast<T*>(data);
  }

  // Each check throws std::invalid_argument, or returns the tensor.
  const Tensor& OfType(DType expected) const;
  const Tensor& OfFloatType() const;
  const Tensor& OfShape(const Shape& expected) const;
  const Tensor& OfScalars() const;
};

class Attributes {
 public:
  // Each throws std::invalid_argument if the attribute is missing or has another type.
  virtual int64_t Int(std::string_view name) const = 0;
  virtual double Float(std::string_view name) const = 0;
  virtual std::span<const int64_t> Ints(std::string_view name) const = 0;

 protected:
  ~Attributes() = default;
};

class Call {
 public:
  // Takes tensors whose `shape` is the whole buffer's, and splits the batch axes off them.
  Call(std::vector<Tensor> operands, std::vector<Tensor> results, const Attributes& attributes);

  // Buffers are taken in order, and `name` appears in errors.
  const Tensor& NextOperand(const char* name);
  const Tensor& NextResult(const char* name);
  // A result that is summed over the batch axes along which it is shared. Along those it may have
  // spare slots, which the kernel must clear.
  const Tensor& NextSum(const char* name);
  // Takes the last result, a buffer of bytes, out of the call.
  Tensor TakeScratch();
  // Throws if a buffer was not taken.
  void Finish() const;

  std::span<Tensor> operands() { return operands_; }
  std::span<Tensor> results() { return results_; }
  const Shape& batch() const { return batch_; }
  const Attributes& attributes() const { return attributes_; }

 private:
  std::vector<Tensor> operands_, results_;
  size_t operands_taken_ = 0, results_taken_ = 0;
  Shape batch_;
  const Attributes& attributes_;
};

// By NumPy's name. Throws std::invalid_argument if no kernel takes it.
DType DTypeNamed(std::string_view name);

// Throws std::invalid_argument unless the condition holds.
void Require(bool condition, const char* complaint);

}  // namespace jax_ops
