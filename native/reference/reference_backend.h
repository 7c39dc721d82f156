#pragma once

#include "graph/backend.h"

namespace lb::reference {

// Every operation as the plainest loop, summed in doubles. Tuned kernels are tested against it.
std::unique_ptr<Backend> make_backend(const Config& config);

}  // namespace lb::reference
