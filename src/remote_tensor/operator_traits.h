#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <optional>
#include <vector>

namespace gradwire {

using Stack = std::vector<c10::IValue>;

/// What running one of torch's operators on remote tensors needs to know of it. Most of this comes
/// from its schema and tags.
struct OperatorTraits {
  enum class Kind : uint8_t {
    /// Defined by other operators. These arrive undecomposed only in inference mode.
    kComposite,
    /// Reads or changes only metadata, such as a view does, and so runs on the driver's handles.
    kMetadata,
    /// The same, but its first argument may need a larger storage.
    kResize,
    /// Gives its first argument another storage.
    kSet,
    /// Treats the elements of its lists apart, as the `foreach` and fused optimizers' operators do.
    kListwise,
    /// Not torch's own. If its owner lacks it, it runs on the driver, on copies.
    kCustom,
    kOrdinary,
  };

  struct Argument {
    bool is_written = false;
    /// A number whose value cannot change the results' metadata.
    bool is_scalar = false;
    /// A tensor that an accelerator's kernel wants on the CPU.
    bool is_on_host = false;
  };

  /// How the second argument indexes the first.
  struct Indices {
    int64_t dim;
    /// The argument with an index that may be out of range.
    std::optional<size_t> ignored;
  };

  explicit OperatorTraits(c10::OperatorHandle handle);

  /// Whether it draws random numbers, given these arguments.
  bool draws(const Stack& arguments) const;

  c10::OperatorHandle handle;
  Kind kind;
  std::vector<Argument> arguments;
  /// For each result, the argument that it is, if any.
  std::vector<std::optional<size_t>> returned_arguments;
  std::optional<size_t> generator_argument;
  /// Whether the values of its operands decide the results' shapes, or whether it fails.
  bool depends_on_values;
  bool is_pointwise;
  std::optional<Indices> indices;

 private:
  bool is_random_;
  std::optional<size_t> dropout_argument_;
};

}  // namespace gradwire
