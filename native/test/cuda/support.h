#pragma once

#include <cstdlib>
#include <string>

#include "test/cases.h"

namespace lb::test {

constexpr int kFormats[] = {LB_F16, LB_BF16};

// The largest relative error of rounding once.
inline float rounding(int format) { return format == LB_F16 ? 0x1p-11f : 0x1p-8f; }

// Sets one of the shim's variables, for as long as it lives. A real GPU ignores it.
struct Setting {
  Setting(const char* variable, int value) : name(variable) { setenv(name, std::to_string(value).c_str(), true); }
  ~Setting() { unsetenv(name); }

  const char* const name;
};

// A GPU before Ada has none, so the tests of them do nothing there.
inline bool has_fp8_gemms() { return std::atoi(kernel_name() + sizeof "sm") >= 89; }

inline SmallModel on_gpu(int format, SmallModel model = {}) {
  model.settings.dtype = model.weight_format = format;
  if (code_bits(model.cache_format) == 0) model.cache_format = format;
  return model;
}

// Whether `run`, given either back end, returns nearly the same values.
template <class Run>
bool agrees(float tolerance, Run run) {
  return close(run(lb::make_backend), run(reference::make_backend), tolerance);
}

// A back end in the middle of a step, for testing one op.
struct InStep {
  InStep(MakeBackend make, const SmallModel& model, const StepData& data)
      : hidden_size(model.hidden_size), config(model.config()), backend(start(make, config)) {
    begin(data);
  }

  void begin(const StepData& data) {
    EncoderInputs encoder{};
    encoder.stage_merges = {false};  // so that rows may have slots
    step.read(data.view(), config, {hidden_size}, 0, encoder);
    backend->begin_step(step);
  }

  std::unique_ptr<Weight> matrix(const Values& values, int columns) const {
    const int rows = int(values.size()) / columns;
    auto weight = backend->make_matrix({rows, columns, config.dtype});
    weight->write({0, LB_F32, 0, rows, columns, false}, values.data());
    return weight;
  }

  std::unique_ptr<Activations> rows(const Values& values, int width) const {
    auto activations = backend->make_activations(width);
    activations->assign(values);
    return activations;
  }

  const int hidden_size;
  const Config config;
  const std::unique_ptr<Backend> backend;
  Step step;
};

}  // namespace lb::test
