#include "remote_tensor/ivalue_codec.h"

#include <ATen/core/jit_type.h>

#include <algorithm>

#include "torch_internals/dispatcher.h"

namespace gradwire {
namespace {

enum class IValueTag : uint8_t {
  kNone,
  kBool,
  kInt,
  kDouble,
  kComplex,
  kString,
  kCpuDevice,
  kUndefinedTensor,
  kWrappedNumber,
  kTensor,
  kList,
};

c10::TypePtr element_type_of(c10::TypePtr type) {
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  const auto list = type->cast<c10::ListType>();
  if (!list) throw ProtocolError("a list where an operator takes none");
  return list->getElementType();
}

}  // namespace

bool is_encodable(const c10::IValue& value) {
  if (value.isTensor()) return !value.toTensor().defined() || value.toTensor().is_cpu();
  if (value.isList()) return std::ranges::all_of(value.toListRef(), is_encodable);
  if (value.isDevice()) return value.toDevice().is_cpu();
  return value.isNone() || value.isBool() || value.isInt() || value.isDouble() ||
         value.isComplexDouble() || value.isString();
}

void IValueWriter::write(const c10::IValue& value, bool with_numbers) const {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    if (!tensor.defined()) {
      out.put(IValueTag::kUndefinedTensor);
    } else if (is_wrapped_number(tensor)) {
      out.put(IValueTag::kWrappedNumber);
      write(tensor.item(), with_floats);
    } else {
      out.put(IValueTag::kTensor);
      write_tensor(tensor);
    }
  } else if (value.isNone()) {
    out.put(IValueTag::kNone);
  } else if (value.isBool()) {
    out.put(IValueTag::kBool).put(value.toBool());
  } else if (value.isInt()) {
    out.put(IValueTag::kInt).put(with_numbers ? value.toInt() : 0);
  } else if (value.isDouble()) {
    out.put(IValueTag::kDouble).put(with_floats ? value.toDouble() : 0);
  } else if (value.isComplexDouble()) {
    const c10::complex<double> number = with_floats ? value.toComplexDouble() : 0;
    out.put(IValueTag::kComplex).put(number.real()).put(number.imag());
  } else if (value.isString()) {
    out.put(IValueTag::kString).put(std::string_view(value.toStringRef()));
  } else if (value.isDevice() && value.toDevice().is_cpu()) {
    out.put(IValueTag::kCpuDevice);
  } else if (value.isList()) {
    out.put(IValueTag::kList).put_count(value.toListRef().size());
    for (const c10::IValue& element : value.toListRef()) write(element, with_numbers);
  } else {
    throw Error("an operator's value of the kind " + value.tagKind() + " cannot cross workers");
  }
}

c10::IValue read_ivalue(Reader& in, const c10::TypePtr& type,
                        c10::function_ref<at::Tensor()> read_tensor) {
  switch (in.get_enum(IValueTag::kList)) {
    case IValueTag::kNone:
      return {};
    case IValueTag::kBool:
      return in.get<bool>();
    case IValueTag::kInt:
      return in.get<int64_t>();
    case IValueTag::kDouble:
      return in.get<double>();
    case IValueTag::kComplex:
      return c10::complex<double>{in.get<double>(), in.get<double>()};
    case IValueTag::kString:
      return std::string(in.get_text());
    case IValueTag::kCpuDevice:
      return c10::Device(c10::kCPU);
    case IValueTag::kUndefinedTensor:
      return at::Tensor();
    case IValueTag::kWrappedNumber:
      if (Reader(in).get_enum(IValueTag::kComplex) == IValueTag::kNone) {
        throw ProtocolError("a number is missing");
      }
      return wrap_number(read_ivalue(in, type, read_tensor).toScalar());
    case IValueTag::kTensor:
      return read_tensor();
    case IValueTag::kList:
      break;
  }
  AnyList list(element_type_of(type));
  for (size_t count = in.get_count(1); count > 0; --count) {
    list.push_back(read_ivalue(in, list.elementType(), read_tensor));
  }
  return list;
}

void for_each_tensor_in(const c10::IValue& value, TensorVisitor visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& element : value.toListRef()) for_each_tensor_in(element, visit);
}

c10::IValue map_tensors(const c10::IValue& value,
                        c10::function_ref<at::Tensor(const at::Tensor&)> replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  AnyList list(value.toList().elementType());
  for (const c10::IValue& element : value.toListRef()) {
    list.push_back(map_tensors(element, replace));
  }
  return list;
}

}  // namespace gradwire
