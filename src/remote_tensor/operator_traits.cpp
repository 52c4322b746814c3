#include "remote_tensor/operator_traits.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>

#include "base/text.h"
#include "gradwire/error.h"

namespace gradwire {
namespace {

constexpr std::string_view kAten = "aten::";

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Without the namespace if that is torch's own.
std::string_view short_name(const c10::OperatorHandle& handle) {
  const std::string_view name = handle.operator_name().name;
  return name.starts_with(kAten) ? name.substr(kAten.size()) : name;
}

bool returns_view(const c10::FunctionSchema& schema) {
  return std::ranges::any_of(schema.returns(), [](const c10::Argument& result) {
    return result.alias_info() != nullptr && !result.alias_info()->isWrite();
  });
}

OperatorTraits::Kind kind_of(const c10::OperatorHandle& handle) {
  using Kind = OperatorTraits::Kind;
  const std::string_view name = short_name(handle);
  const c10::FunctionSchema& schema = handle.schema();
  if (handle.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
      !handle.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return Kind::kComposite;
  }
  const bool is_custom = !handle.operator_name().name.starts_with(kAten);
  if (returns_view(schema) && (is_custom || name.starts_with("_nested"))) {
    throw Error(concat("the operator ", schema.name(),
                       " cannot make a view of a tensor on another worker. Keep its module on the "
                       "driver, by leaving it out of a mapping given to split()"));
  }
  if (is_custom) return Kind::kCustom;
  if (is_one_of(name, {"resize_", "resize_as_"})) return Kind::kResize;
  if (name == "set_") return Kind::kSet;
  if (returns_view(schema) || handle.hasTag(at::Tag::inplace_view) ||
      is_one_of(name, {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "is_same_size",
                       "is_set_to", "_has_same_storage_numel", "_assert_tensor_metadata",
                       "dense_dim", "sparse_dim"})) {
    return Kind::kMetadata;
  }
  const bool is_listwise =
      name.starts_with("_foreach_") || name.starts_with("_amp_foreach_") ||
      is_one_of(name, {"_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_"});
  // Some overloads take the scalars for their lists' elements in one tensor.
  const std::optional<int> scalars = schema.argumentIndexWithName("scalars");
  const bool packs_scalars =
      scalars && schema.arguments()[*scalars].type()->kind() == c10::TypeKind::TensorType;
  return is_listwise && !packs_scalars && schema.returns().size() <= 1 ? Kind::kListwise
                                                                       : Kind::kOrdinary;
}

bool is_scalar_type(c10::TypePtr type) {
  while (type->containedTypes().size() == 1 && type->kind() != c10::TypeKind::NumberType) {
    type = type->containedType(0);
  }
  return type->kind() == c10::TypeKind::NumberType;
}

std::optional<size_t> argument_returned_as(const c10::Argument& result,
                                           const c10::FunctionSchema& schema) {
  if (result.alias_info() == nullptr) return std::nullopt;
  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    if (alias != nullptr && alias->beforeSets() == result.alias_info()->beforeSets()) return i;
  }
  return std::nullopt;
}

}  // namespace

OperatorTraits::OperatorTraits(c10::OperatorHandle operator_handle)
    : handle(std::move(operator_handle)),
      kind(kind_of(handle)),
      is_pointwise(handle.hasTag(at::Tag::pointwise)),
      is_random_(handle.hasTag(at::Tag::nondeterministic_seeded)) {
  const c10::FunctionSchema& schema = handle.schema();
  const std::string_view name = short_name(handle);
  // Other libraries seldom tag their operators, so these may draw or have any shape.
  const bool is_opaque = kind == Kind::kCustom && !is_pointwise;
  is_random_ |= is_opaque && !name.starts_with("gradwire::");
  if (name == "embedding") indices = {0, std::nullopt};
  if (is_one_of(name, {"nll_loss_forward", "nll_loss2d_forward"})) {
    indices = {1, schema.argumentIndexWithName("ignore_index")};
  }
  // Batch norm's schemas do not tell that it writes its running statistics.
  const bool is_batch_norm = name.find("batch_norm") != name.npos && !name.ends_with("backward");
  for (const c10::Argument& argument : schema.arguments()) {
    if (argument.name() == "generator") generator_argument = arguments.size();
    if (argument.name() == "dropout_p" && !is_opaque) dropout_argument_ = arguments.size();
    const bool is_written =
        (argument.alias_info() != nullptr && argument.alias_info()->isWrite()) ||
        (is_batch_norm && argument.name().starts_with("running_"));
    arguments.push_back({is_written, is_scalar_type(argument.type()),
                         (argument.name() == "lengths" && name == "_pack_padded_sequence") ||
                             is_one_of(argument.name(), {"batch_sizes", "scalars"})});
  }
  for (const c10::Argument& result : schema.returns()) {
    returned_arguments.push_back(argument_returned_as(result, schema));
  }
  // The results of `slice_scatter` and its like depend on the size of their operand's storage.
  depends_on_values =
      is_opaque || handle.hasTag(at::Tag::dynamic_output_shape) ||
      (schema.returns().empty() && !schema.is_mutable()) || name.ends_with("_scatter") ||
      (name.find("linalg_") != name.npos && name != "linalg_vector_norm") ||
      is_one_of(name, {"binary_cross_entropy", "cholesky", "cholesky_inverse", "histc", "bernoulli",
                       "binomial", "multinomial", "normal", "poisson"}) ||
      (name == "bernoulli_" && schema.overload_name() == "Tensor");
}

bool OperatorTraits::draws(const Stack& values) const {
  return is_random_ && !(dropout_argument_ && values[*dropout_argument_].toDouble() == 0);
}

}  // namespace gradwire
