#include "optim/libtorch_records.h"

#include <ATen/ops/scalar_tensor.h>

#include <cmath>

#include "base/text.h"

namespace gradwire {
namespace {

/// Python keeps the number of steps in a tensor, and allows one for an option.
double number_in(const Value& value) {
  const auto* tensor = std::get_if<at::Tensor>(&value.content);
  if (tensor == nullptr) return from_value<double>(value);
  if (!tensor->defined() || tensor->numel() != 1) throw Error("expected one number, got a tensor");
  return tensor->item<double>();
}

void read(const Value& value, double& number) {
  number = number_in(value);
}

void read(const Value& value, bool& flag) {
  const bool* given = std::get_if<bool>(&value.content);
  flag = given != nullptr ? *given : number_in(value) != 0;
}

void read(const Value& value, std::tuple<double, double>& pair) {
  const auto [first, second] = from_value<std::pair<Value, Value>>(value);
  pair = {number_in(first), number_in(second)};
}

void read(const Value& value, int64_t& steps) {
  const double number = number_in(value);
  if (!(number >= 0 && number < 0x1p62)) throw Error(concat(number, " is no number of steps"));
  steps = std::llround(number);
}

void read(const Value& value, at::Tensor& tensor) {
  tensor = value.as<at::Tensor>();
}

void assign(const Field& field, const Value& value) {
  try {
    std::visit([&](auto* place) { read(value, *place); }, field.place);
  } catch (const Error& error) {
    throw Error(concat("the optimizer's '", field.name, "': ", error.what()));
  }
}

/// A float32, as in Python, for as long as that is exact.
at::Tensor steps_as_tensor(int64_t steps) {
  return at::scalar_tensor(steps, steps <= (1 << 24) ? at::kFloat : at::kDouble);
}

bool is_absent(const Value& value) {
  const auto* tensor = std::get_if<at::Tensor>(&value.content);
  return tensor != nullptr ? !tensor->defined()
                           : std::holds_alternative<std::monostate>(value.content);
}

Record record_of(const std::vector<Field>& fields) {
  Record record;
  for (const Field& field : fields) {
    int64_t* const* steps = std::get_if<int64_t*>(&field.place);
    Value value = steps != nullptr
                      ? to_value(steps_as_tensor(**steps))
                      : std::visit([](const auto* place) { return to_value(*place); }, field.place);
    if (!is_absent(value)) record.emplace(field.name, std::move(value));
  }
  return record;
}

}  // namespace

Record record_of(const Algorithm& algorithm, Algorithm::Options& options) {
  return record_of(algorithm.option_fields(options));
}

Record record_of(const Algorithm& algorithm, Algorithm::State& state) {
  return record_of(algorithm.state_fields(state));
}

void set_option(const Algorithm& algorithm, Algorithm::Options& options, const std::string& name,
                const Value& value) {
  for (const Field& field : algorithm.option_fields(options)) {
    if (field.name == name) assign(field, value);
  }
}

std::unique_ptr<Algorithm::State> state_from(const Algorithm& algorithm, Record record) {
  std::erase_if(record, [](const auto& entry) { return is_absent(entry.second); });
  if (record.empty()) return nullptr;
  std::unique_ptr<Algorithm::State> state = algorithm.make_state();
  for (const Field& field : algorithm.state_fields(*state)) {
    if (const auto entry = record.extract(std::string(field.name))) {
      assign(field, entry.mapped());
    } else if (!field.optional) {
      throw Error(concat("this is no state of ", algorithm.name, ": it lacks '", field.name, "'"));
    }
  }
  if (record.empty()) return state;
  throw Error(
      concat("this is no state of ", algorithm.name, ": it has '", record.begin()->first, "'"));
}

}  // namespace gradwire
