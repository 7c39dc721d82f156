#include "cpu/attention_tasks.h"

namespace lb::cpu {

std::unique_ptr<PagedAttention> make_quantized_attention(const Config& config, ThreadPool& pool) {
  if (config.cache_bits == 8) return std::make_unique<Attention<Code>>(config, pool);
  return std::make_unique<Attention<CodePair>>(config, pool);
}

}  // namespace lb::cpu
