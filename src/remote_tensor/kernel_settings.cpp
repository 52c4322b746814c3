#include "remote_tensor/kernel_settings.h"

#include <ATen/Context.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>

namespace gradwire {
namespace {

struct KernelSetting {
  int (*get)();
  void (*set)(int);
};

template <at::Float32Op Op>
constexpr KernelSetting kOneDnnPrecision{
    [] {
      return static_cast<int>(at::globalContext().float32Precision(at::Float32Backend::MKLDNN, Op));
    },
    [](int value) {
      at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, Op,
                                              static_cast<at::Float32Precision>(value));
    }};

constexpr std::array kKernelSettings{
    // oneDNN's LSTM keeps a workspace for its backward only in grad mode.
    KernelSetting{[]() -> int { return c10::GradMode::is_enabled(); },
                  [](int value) { c10::GradMode::set_enabled(value != 0); }},
    KernelSetting{[] { return static_cast<int>(c10::get_default_dtype_as_scalartype()); },
                  [](int value) {
                    c10::set_default_dtype(
                        c10::scalarTypeToTypeMeta(static_cast<at::ScalarType>(value)));
                  }},
    KernelSetting{[] {
                    const at::Context& context = at::globalContext();
                    return (context.deterministicAlgorithms() ? 1 : 0) |
                           (context.deterministicAlgorithmsWarnOnly() ? 2 : 0);
                  },
                  [](int value) {
                    at::globalContext().setDeterministicAlgorithms((value & 1) != 0,
                                                                   (value & 2) != 0);
                  }},
    KernelSetting{[]() -> int { return at::globalContext().userEnabledMkldnn(); },
                  [](int value) { at::globalContext().setUserEnabledMkldnn(value != 0); }},
    KernelSetting{[]() -> int { return at::globalContext().deterministicMkldnn(); },
                  [](int value) { at::globalContext().setDeterministicMkldnn(value != 0); }},
    kOneDnnPrecision<at::Float32Op::MATMUL>,
    kOneDnnPrecision<at::Float32Op::CONV>,
    kOneDnnPrecision<at::Float32Op::RNN>,
};

}  // namespace

KernelSettings KernelSettings::current() {
  static_assert(kKernelSettings.size() == kCount);
  KernelSettings settings;
  for (size_t i = 0; i < kCount; ++i) settings.values_[i] = kKernelSettings[i].get();
  return settings;
}

void KernelSettings::write(Writer& out) const {
  for (const uint8_t value : values_) out.put(value);
}

KernelSettings KernelSettings::read(Reader& in) {
  KernelSettings settings;
  for (uint8_t& value : settings.values_) value = in.get<uint8_t>();
  return settings;
}

KernelSettingsGuard::KernelSettingsGuard(const KernelSettings& wanted) : wanted_(wanted) {
  for (size_t i = 0; i < KernelSettings::kCount; ++i) {
    if (wanted_.values_[i] != before_.values_[i]) kKernelSettings[i].set(wanted_.values_[i]);
  }
}

KernelSettingsGuard::~KernelSettingsGuard() {
  for (size_t i = 0; i < KernelSettings::kCount; ++i) {
    if (wanted_.values_[i] != before_.values_[i]) kKernelSettings[i].set(before_.values_[i]);
  }
}

}  // namespace gradwire
