#include "api/optimizer_shares.h"

#include <ATen/ops/stack.h>

#include <exception>

#include "api/futures.h"
#include "base/text.h"
#include "optim/clipping.h"
#include "rpc/scope.h"

namespace gradwire {
namespace {

PeerId owner_of(const Ref<at::Tensor>& parameter) {
  return to_value(parameter).as<std::shared_ptr<Reference>>()->owner();
}

Record group_of(const OptimizerShares::Parameters& parameters, Record options) {
  options["params"] = to_value(parameters);
  return options;
}

}  // namespace

template <class... Arguments>
Future<Value> OptimizerShares::call(PeerId owner, const char* function,
                                    const Arguments&... arguments) const {
  return Future<Value>(call_by_name(runtime_of(*worker_).shared_from_this(), owner,
                                    concat("gradwire.optimizer.", function),
                                    {to_value(arguments)...}, std::nullopt));
}

template <class Start>
std::map<PeerId, Value> OptimizerShares::ask(const Shares& shares, int64_t context,
                                             const Start& start) const {
  if (!damage_.empty()) throw Error("this optimizer failed to add a group: " + damage_);
  // The call brings the context to an owner that the forward pass never reached.
  const ScopeGuard scope({static_cast<GlobalId>(context), true});
  // Waits for all before it throws, so that no owner is still at work when the caller goes on.
  std::exception_ptr first_error;
  const auto attempt = [&](const auto& action) {
    try {
      action();
    } catch (const Error&) {
      if (!first_error) first_error = std::current_exception();
    }
  };
  std::map<PeerId, Future<Value>> calls;
  for (const auto& each : shares) {
    attempt([&] { calls.emplace(each.first, start(each.first, each.second)); });
  }
  std::map<PeerId, Value> results;
  for (const auto& each : calls) attempt([&] { results.emplace(each.first, each.second.get()); });
  if (first_error) std::rethrow_exception(first_error);
  return results;
}

/// What each owner gains by the next group.
OptimizerShares::Shares OptimizerShares::without_ties(const Parameters& parameters) const {
  Shares listed;
  for (const Ref<at::Tensor>& each : parameters) listed[owner_of(each)].groups[0].push_back(each);
  const auto identities = ask(listed, 0, [&](PeerId owner, const Share& share) {
    return call(owner, "identify", share.groups.at(0));
  });
  Shares gains;
  std::map<PeerId, size_t> seen;
  size_t number = parameters_;
  for (size_t i = 0; i < parameters.size(); ++i) {
    const PeerId owner = owner_of(parameters[i]);
    const auto identity =
        from_value<uint64_t>(identities.at(owner).as<Value::List>().at(seen[owner]++));
    if (shares_.contains(owner) && shares_.at(owner).identities.contains(identity)) {
      throw Error(concat("some parameters appear in more than one parameter group: parameter ", i,
                         " of the new group, on worker '", parameters[i].owner(), "'"));
    }
    Share& gain = gains[owner];
    if (!gain.identities.insert(identity).second) continue;
    gain.groups[groups_].push_back(parameters[i]);
    gain.numbers.push_back(number++);
  }
  return gains;
}

size_t OptimizerShares::add_group(const Parameters& parameters, const Record& options) {
  Shares gains = without_ties(parameters);
  std::map<PeerId, Value> created;
  try {
    created = ask(gains, 0, [&](PeerId owner, const Share& gain) {
      const Record group = group_of(gain.groups.at(groups_), options);
      return shares_.contains(owner) ? call(owner, "add_group", shares_.at(owner).optimizer, group)
                                     : call(owner, "create", algorithm_, std::vector{group});
    });
  } catch (const Error& error) {
    damage_ = error.what();
    throw;
  }
  const size_t before = parameters_;
  for (auto& [owner, gain] : gains) {
    Share& share = shares_[owner];
    if (!share.optimizer) share.optimizer = from_value<Ref<Value>>(created.at(owner));
    share.groups.merge(gain.groups);
    share.identities.merge(gain.identities);
    share.numbers.insert(share.numbers.end(), gain.numbers.begin(), gain.numbers.end());
    parameters_ += gain.numbers.size();
  }
  ++groups_;
  return parameters_ - before;
}

void OptimizerShares::step(int64_t context, const Options& options) const {
  ask(shares_, context, [&](PeerId owner, const Share& share) {
    Changes all;  // few enough to send each time
    size_t place = 0;
    for (const auto& [group, parameters] : share.groups) {
      for (const auto& [name, value] : options.at(group)) all.emplace_back(place, name, value);
      ++place;
    }
    return call(owner, "step", share.optimizer, all);
  });
}

void OptimizerShares::zero_grad() const {
  ask(shares_, 0, [&](PeerId owner, const Share& share) {
    return call(owner, "zero_grad", share.optimizer, true);
  });
}

double OptimizerShares::clip(int64_t context, double max_norm, double norm_type) const {
  const auto answers = ask(shares_, context, [&](PeerId owner, const Share& share) {
    return call(owner, "norms", share.optimizer, norm_type);
  });
  std::vector<at::Tensor> norms(parameters_);
  for (const auto& [owner, share] : shares_) {
    const std::vector<at::Tensor> owned = answers.at(owner).as<at::Tensor>().cpu().unbind();
    for (size_t i = 0; i < share.numbers.size(); ++i) norms[share.numbers[i]] = owned.at(i);
  }
  const at::Tensor total = total_norm(at::stack(norms), norm_type);
  if (const double factor = clipping_factor(total, max_norm); factor != 1) {
    ask(shares_, context, [&](PeerId owner, const Share& share) {
      return call(owner, "scale", share.optimizer, factor);
    });
  }
  return total.item<double>();
}

OptimizerShares::States OptimizerShares::states() const {
  const auto answers = ask(shares_, 0, [&](PeerId owner, const Share& share) {
    return call(owner, "state", share.optimizer);
  });
  States states;
  for (const auto& [owner, share] : shares_) {
    for (auto& [position, record] : from_value<States>(answers.at(owner))) {
      states[share.numbers.at(position)] = std::move(record);
    }
  }
  return states;
}

void OptimizerShares::load(const States& states, const Options& options) {
  const auto created = ask(shares_, 0, [&](PeerId owner, const Share& share) {
    std::vector<Record> groups;
    groups.reserve(share.groups.size());
    for (const auto& [group, parameters] : share.groups) {
      groups.push_back(group_of(parameters, options.at(group)));
    }
    return call(owner, "create", algorithm_, groups);
  });
  ask(shares_, 0, [&](PeerId owner, const Share& share) {
    States owned;
    for (size_t i = 0; i < share.numbers.size(); ++i) {
      if (states.contains(share.numbers[i])) owned[i] = states.at(share.numbers[i]);
    }
    return call(owner, "load", created.at(owner), owned, Changes());
  });
  for (auto& [owner, share] : shares_) share.optimizer = from_value<Ref<Value>>(created.at(owner));
}

}  // namespace gradwire
