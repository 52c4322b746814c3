#pragma once

#include <cstdint>
#include <string>

#include "base/bytes.h"
#include "base/ids.h"
#include "device/device_map.h"
#include "rpc/autocast.h"
#include "rpc/checkpoint.h"

namespace gradwire {

/// The header of a request.
struct Request {
  enum class Service : uint8_t {
    /// Run `function` and reply with its result.
    kCall,
    /// Run `function` and keep its result as the value of the reference `subject`.
    kCreate,
    /// Reply with the value of the reference `subject`.
    kFetch,
  };
  static constexpr size_t kServices = 3;

  enum class Language : uint8_t {
    /// `function` was registered under that name, and the payload is the list of its arguments.
    /// They, and the reply, are values that every language can read.
    kCrossLanguage,
    /// The Python bindings know what `function` and the payload mean.
    kPython,
  };

  Service service = Service::kCall;
  Language language = Language::kCrossLanguage;
  std::string function = {};
  GlobalId subject = 0;
  /// The caller's map for the callee, which RpcClient fills in. The reply takes its inverse.
  DeviceMap devices = {};
  /// These two come from the caller's CallScope, and are filled in too.
  Autocast autocast = {};
  CheckpointTag checkpoint = {};

  void write(Writer& out) const {
    devices.write(out.put(service).put(language).put(function).put(subject));
    autocast.write(out);
    checkpoint.write(out);
  }

  static Request read(Reader& in) {
    return {in.get_enum(Service::kFetch), in.get_enum(Language::kPython),
            std::string(in.get_text()),   in.get<GlobalId>(),
            DeviceMap::read(in),          Autocast::read(in),
            CheckpointTag::read(in)};
  }

  /// For traces and tables.
  std::string_view name() const {
    return service == Service::kFetch ? std::string_view("to_here") : function;
  }

  bool is_cross_language() const { return language == Language::kCrossLanguage; }

  /// For error messages.
  std::string describe() const {
    return service == Service::kFetch ? "to_here()" : "the call of '" + function + "'";
  }
};

}  // namespace gradwire
