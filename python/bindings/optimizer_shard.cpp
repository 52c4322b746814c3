#include "optimizer_shard.h"

#include "optimizer_values.h"
#include "values.h"

namespace gradwire::python {
namespace {

/// Needs the GIL.
py::object shard_module_member(const char* name) {
  return call(py::module_::import("importlib").attr("import_module"), "gradwire.optim._shard")
      .attr(name);
}

/// An OptimizerShard that forwards to the Python class of that name.
class PythonShard final : public OptimizerShard {
 public:
  PythonShard(References& references, py::object shard)
      : encoder_{references}, shard_(std::move(shard)) {}

  /// Not kept here: `torch.utils.swap_tensors` refuses a tensor that C++ holds.
  std::vector<at::Tensor> parameters() override {
    const WithGil gil;
    return to_tensors(member("parameters"));
  }

  void add_group(const Record& group) override {
    const WithGil gil;
    call(member("add_group"), to_python_object(to_value(group)));
  }

  void set_options(const OptionChanges& changes) override {
    const WithGil gil;
    call(member("set_options"), to_python_object(to_value(changes)));
  }

  void step() override {
    const WithGil gil;
    call(member("optimizer").attr("step"));
  }

  void zero_grad(bool set_to_none) override {
    const WithGil gil;
    call(member("zero_grad"), set_to_none);
  }

  TensorPieces pieces() override {
    const WithGil gil;
    return from_value<TensorPieces>(encoder_.encode(call(member("pieces"))));
  }

  at::Tensor plain_norm(const at::Tensor& norm) override {
    const WithGil gil;
    return to_tensor(call(member("plain_norm"), from_tensor(norm)));
  }

  OptimizerState state() override {
    const WithGil gil;
    return encoder_.state(call(member("state")));
  }

  CommitLoad prepare_load(OptimizerState state) override {
    const WithGil gil;
    const auto prepared = std::make_shared<GilSafeObject>(
        call(member("prepare_load"), to_python_object(to_value(state))));
    return [this, prepared] {
      const WithGil again;
      return encoder_.all_options(call(member("load"), prepared->get()));
    };
  }

 private:
  py::object member(const char* name) const { return shard_.get().attr(name); }

  const OptimizerValueEncoder encoder_;
  const GilSafeObject shard_;
};

class PythonShardFactory final : public ShardFactory {
 public:
  std::vector<int64_t> identify(const Value& references) const override {
    const WithGil gil;
    std::vector<int64_t> identities;
    for (const py::handle each :
         call(shard_module_member("identify"), to_python_object(references))) {
      identities.push_back(each.cast<int64_t>());
    }
    return identities;
  }

  void check_separable(const Value& optimizer, const std::vector<Record>& groups, bool splits_group,
                       bool starts_late) const override {
    const WithGil gil;
    call(shard_module_member("check_separable"), to_python_object(optimizer),
         to_python_object(to_value(groups)), splits_group, starts_late);
  }

  Created create(const Value& optimizer, const std::vector<Record>& groups) const override {
    const Value& parameter = groups.at(0).at("params").as<Value::List>().at(0);
    References& references = parameter.as<std::shared_ptr<Reference>>()->table();
    const WithGil gil;
    const py::object shard = call(shard_module_member("OptimizerShard"),
                                  to_python_object(optimizer), to_python_object(to_value(groups)));
    const OptimizerValueEncoder encoder{references, /*summarize=*/false};
    return {std::make_shared<PythonShard>(references, shard),
            encoder.options(call(shard.attr("defaults"))),
            encoder.all_options(call(shard.attr("options")))};
  }
};

}  // namespace

const ShardFactory& python_shard_factory() {
  static const auto* const kFactory = new PythonShardFactory;  // pool threads may outlive main
  return *kFactory;
}

}  // namespace gradwire::python
