#include "common/xla_call.h"

#include <new>
#include <stdexcept>
#include <string>

namespace jax_ops {
namespace {

class XlaAttributes final : public Attributes {
 public:
  explicit XlaAttributes(ffi::Dictionary dictionary) : dictionary_(dictionary) {}

  int64_t Int(std::string_view name) const override { return Get<int64_t>(name, "an int64"); }
  double Float(std::string_view name) const override { return Get<double>(name, "a float64"); }
  std::span<const int64_t> Ints(std::string_view name) const override {
    const auto values = Get<ffi::Span<const int64_t>>(name, "an int64 array");
    return {values.begin(), values.size()};
  }

 private:
  template <typename T>
  T Get(std::string_view name, const char* kind) const {
    const auto value = dictionary_.get<T>(name);
    if (!value.has_value()) {
      throw std::invalid_argument("the attribute " + std::string(name) + " must be " + kind);
    }
    return *value;
  }

  ffi::Dictionary dictionary_;
};

DType Convert(ffi::DataType dtype) {
  constexpr std::pair<ffi::DataType, DType> kTypes[] = {
      {ffi::DataType::PRED, DType::kBool},   {ffi::DataType::U8, DType::kUint8},
      {ffi::DataType::S32, DType::kInt32},   {ffi::DataType::U32, DType::kUint32},
      {ffi::DataType::F16, DType::kFloat16}, {ffi::DataType::BF16, DType::kBFloat16},
      {ffi::DataType::F32, DType::kFloat32}, {ffi::DataType::F64, DType::kFloat64}};
  for (const auto& [theirs, ours] : kTypes) {
    if (dtype == theirs) return ours;
  }
  throw std::invalid_argument("a buffer has a dtype that no kernel takes");
}

Tensor Convert(const ffi::AnyBuffer& buffer) {
  const auto extents = buffer.dimensions();
  return {buffer.untyped_data(), Convert(buffer.element_type()),
          Shape(extents.begin(), extents.end()), Shape(),
          static_cast<int64_t>(buffer.element_count())};
}

constexpr size_t kMaxTargets = 64;
// Never freed: XLA may call a handler while the process exits.
const ffi::Ffi* handlers[kMaxTargets];

template <size_t kIndex>
XLA_FFI_Error* Enter(XLA_FFI_CallFrame* frame) {
  return handlers[kIndex]->Call(frame);
}

template <size_t... kIndices>
constexpr std::array<XLA_FFI_Handler*, kMaxTargets> Entries(std::index_sequence<kIndices...>) {
  return {Enter<kIndices>...};
}

}  // namespace

ffi::Error RunCall(const char* kernel, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, const std::function<void(Call&)>& body) {
  const auto failure = [kernel](ffi::ErrorCode code, const char* cause) {
    return ffi::Error(code, std::string("jax_ops_") + kernel + ": " + cause);
  };
  try {
    std::vector<Tensor> inputs, outputs;
    inputs.reserve(operands.size());
    outputs.reserve(results.size());
    for (size_t index = 0; index < operands.size(); ++index) {
      inputs.push_back(Convert(*operands.get<ffi::AnyBuffer>(index)));
    }
    for (size_t index = 0; index < results.size(); ++index) {
      outputs.push_back(Convert(**results.get<ffi::AnyBuffer>(index)));
    }
    const XlaAttributes decoded(attributes);
    Call call(std::move(inputs), std::move(outputs), decoded);
    body(call);
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory");
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  }
}

Target MakeTarget(const char* name, std::unique_ptr<ffi::Ffi> handler) {
  static constexpr auto kEntries = Entries(std::make_index_sequence<kMaxTargets>());
  static size_t count = 0;
  if (count == kMaxTargets) throw std::length_error("raise kMaxTargets to add more kernels");
  handlers[count] = handler.release();
  return {name, reinterpret_cast<void*>(kEntries[count++])};
}

}  // namespace jax_ops
