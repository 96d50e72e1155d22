#include "common/call.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace jax_ops {
namespace {

// In the attribute "varies", an operand that is shared by the whole batch and has no batch axes.
constexpr int64_t kNoBatchAxes = -1;

std::string Describe(const Shape& shape) {
  std::string text = "(";
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    text += axis ? ", " : "";
    text += shape[axis] == kAny ? "any" : std::to_string(shape[axis]);
  }
  return text + ")";
}

constexpr const char* kDTypeNames[] = {"bool",    "uint8",    "int32",   "uint32",
                                       "float16", "bfloat16", "float32", "float64"};

std::string Describe(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }

[[noreturn]] void Refuse(const Tensor& tensor, const std::string& expected,
                         const std::string& found) {
  throw std::invalid_argument(tensor.name + (" must have " + expected) + ", got " + found);
}

// Bit i of `varies` says that the tensor differs along batch axis i.
//
// Stored programs for XLA's batch partitioner give a sum a slot for each element of an axis that
// the devices do not divide, and leave the bit unset. Each element must go to its own slot, since
// only XLA knows which of them are padding. So a result also follows any axis that it spans.
void SplitBatchAxes(Tensor& tensor, int64_t varies, bool is_result, Shape& batch) {
  const int rank = batch.size();
  tensor.strides.assign(rank, 0);
  if (varies == kNoBatchAxes) return;
  Require(std::ssize(tensor.shape) >= rank, "a buffer has fewer axes than batch_rank");
  int64_t stride = 1;
  for (int axis = tensor.shape.size() - 1; axis >= 0; --axis) {
    const int64_t extent = tensor.shape[axis];
    const bool declared = axis < rank && (varies >> axis & 1);
    const bool spans = axis < rank && is_result && extent > 1 && extent == batch[axis];
    tensor.has_element_slots |= spans && !declared;
    if (declared || spans) {
      Require(batch[axis] == kAny || batch[axis] == extent, "buffers disagree on a batch axis");
      batch[axis] = extent;
      tensor.strides[axis] = stride;
    } else if (axis < rank) {
      Require(extent > 0, "a buffer is empty along an axis where it is shared");
    }
    stride *= extent;
  }
  tensor.shape.erase(tensor.shape.begin(), tensor.shape.begin() + rank);
}

Tensor& Take(std::vector<Tensor>& tensors, size_t& taken, const char* name) {
  if (taken == tensors.size()) throw std::invalid_argument(std::string(name) + " is missing");
  tensors[taken].name = name;
  return tensors[taken++];
}

}  // namespace

DType DTypeNamed(std::string_view name) {
  const auto found = std::find(std::begin(kDTypeNames), std::end(kDTypeNames), name);
  Require(found != std::end(kDTypeNames), "a buffer has a dtype that no kernel takes");
  return DType(found - kDTypeNames);
}

void Require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

const Tensor& Tensor::OfType(DType expected) const {
  if (dtype != expected) Refuse(*this, "dtype " + Describe(expected), Describe(dtype));
  return *this;
}

const Tensor& Tensor::OfFloatType() const {
  if (!IsFloat(dtype)) Refuse(*this, "a floating-point dtype", Describe(dtype));
  return *this;
}

const Tensor& Tensor::OfShape(const Shape& expected) const {
  const auto matches = [](int64_t found, int64_t wanted) {
    return wanted == kAny || found == wanted;
  };
  if (!std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), matches)) {
    Refuse(*this, "shape " + Describe(expected), Describe(shape));
  }
  return *this;
}

// In a stored program, a scalar may come with a unit axis, which XLA's batch partitioner needs.
const Tensor& Tensor::OfScalars() const { return shape == Shape{1} ? *this : OfShape({}); }

Call::Call(std::vector<Tensor> operands, std::vector<Tensor> results, const Attributes& attributes)
    : operands_(std::move(operands)), results_(std::move(results)), attributes_(attributes) {
  const int64_t rank = attributes.Int("batch_rank");
  const std::span<const int64_t> varies = attributes.Ints("varies");
  Require(0 <= rank && rank < 63, "batch_rank must be between 0 and 62");
  Require(varies.size() == operands_.size() + results_.size(),
          "varies must have one entry for each buffer");
  // A stored program may have moved one operand to the front, for XLA's batch partitioner.
  if (const int64_t moved = attributes.Int("moved_first")) {
    Require(0 < moved && moved < std::ssize(operands_), "moved_first must name an operand");
    std::rotate(operands_.begin(), operands_.begin() + 1, operands_.begin() + moved + 1);
  }
  batch_.assign(rank, kAny);
  size_t index = 0;
  for (Tensor& tensor : operands_) SplitBatchAxes(tensor, varies[index++], false, batch_);
  for (Tensor& tensor : results_) SplitBatchAxes(tensor, varies[index++], true, batch_);
  std::replace(batch_.begin(), batch_.end(), kAny, int64_t{1});
}

const Tensor& Call::NextOperand(const char* name) { return Take(operands_, operands_taken_, name); }

const Tensor& Call::NextSum(const char* name) { return Take(results_, results_taken_, name); }

const Tensor& Call::NextResult(const char* name) {
  const Tensor& result = NextSum(name);
  int64_t size = 1;
  for (int64_t extent : batch_) size *= extent;
  for (int64_t extent : result.shape) size *= extent;
  if (result.size != size) {
    Refuse(result, std::to_string(size) + " elements", std::to_string(result.size));
  }
  return result;
}

Tensor Call::TakeScratch() {
  Require(!results_.empty() && results_.back().dtype == DType::kUint8,
          "the last result must be scratch, of dtype uint8");
  Tensor scratch = std::move(results_.back());
  results_.pop_back();
  return scratch;
}

void Call::Finish() const {
  Require(operands_taken_ == operands_.size(), "there are too many operands");
  Require(results_taken_ == results_.size(), "there are too many results");
}

}  // namespace jax_ops
