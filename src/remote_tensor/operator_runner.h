#pragma once

#include <map>
#include <span>
#include <string>

#include "remote_tensor/operator_traits.h"
#include "remote_tensor/storage_table.h"
#include "wire/payload.h"

namespace gradwire {

/// The owner's side of run_on_owner: runs operators on the tensors of a table, and stores their
/// results there. For one thread at a time.
class OperatorRunner {
 public:
  explicit OperatorRunner(StorageTable& storages) : storages_(storages) {}

  /// `in` stands at the operator's name. The result describes what the operator returned.
  Payload run(Reader in, std::span<const at::Tensor> attached, StorageId first_result);
  /// `in` holds an operator's name and schema.
  static bool has(Reader in);

 private:
  const OperatorTraits& find(std::string_view name, std::string_view overload);

  StorageTable& storages_;
  std::map<std::pair<std::string_view, std::string_view>, OperatorTraits> operators_;
};

}  // namespace gradwire
