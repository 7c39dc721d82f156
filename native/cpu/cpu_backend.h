#pragma once

#include "model/backend.h"

namespace lb::cpu {

const char* instruction_set();

// `config` must outlive the back end.
std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace lb::cpu
