#include "cpu/attention_tasks.h"

namespace lb::cpu {

std::unique_ptr<PagedAttention> make_float_attention(const Config& config, ThreadPool& pool) {
  if (config.cache_format == LB_F32) return std::make_unique<Attention<float>>(config, pool);
  require(config.cache_format == LB_F16, "the CPU keeps its cache in f16 or f32");
  return std::make_unique<Attention<F16>>(config, pool);
}

}  // namespace lb::cpu
