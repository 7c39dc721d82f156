#pragma once

#include "cpu/thread_pool.h"
#include "graph/backend.h"

namespace lb::cpu {

std::unique_ptr<EncoderKernels> make_encoder_kernels(const Config& config, ThreadPool& pool);

}  // namespace lb::cpu
