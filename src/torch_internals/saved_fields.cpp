#include "torch_internals/saved_fields.h"

#include <torch_nodes.h>

#include <string_view>
#include <unordered_map>
#include <variant>

namespace gradwire {
namespace {

using SavedField = std::variant<SavedVariable Node::*, std::vector<SavedVariable> Node::*>;

struct NamedField {
  const std::type_info* node;
  SavedField field;
};

template <class Field, class Derived>
constexpr NamedField field_of(Field Derived::*field) {
  return {&typeid(Derived), static_cast<Field Node::*>(field)};
}

#define GRADWIRE_SAVED_FIELD(Type, field) field_of(&torch::autograd::generated::Type::field),
constexpr NamedField kSavedFields[] = {
// NOLINT(*-avoid-c-arrays): the compiler counts them
#include <torch_saved_fields.inc>
};
#undef GRADWIRE_SAVED_FIELD

}  // namespace

void visit_saved_fields(Node& node, const SavedVisitor& visit) {
  static const auto& fields = *[] {
    auto* by_type = new std::unordered_map<std::string_view, std::vector<SavedField>>();
    for (const auto& [type, field] : kSavedFields) (*by_type)[type->name()].push_back(field);
    return by_type;  // never freed, since passes may outlive `main`
  }();
  const auto found = fields.find(typeid(node).name());
  if (found == fields.end()) return;
  for (const SavedField& field : found->second) {
    if (field.index() == 0) {
      visit(node.*std::get<0>(field));
    } else {
      for (SavedVariable& each : node.*std::get<1>(field)) visit(each);
    }
  }
}

}  // namespace gradwire
