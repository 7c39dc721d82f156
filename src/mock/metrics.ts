import type { Counters } from "./generator.ts";
import type { MockSettings } from "./settings.ts";

/** Prometheus text under vLLM's names, which routers and load testers know. */
export function metricsText(counters: Counters, { models, slots, draftTokens }: MockSettings): string {
  const values = {
    num_requests_running: counters.running,
    num_requests_waiting: counters.waiting,
    kv_cache_usage_perc: slots ? counters.running / slots : 0,
    num_preemptions_total: counters.preemptions,
    prefix_cache_queries_total: counters.promptTokens,
    prefix_cache_hits_total: counters.cachedTokens,
    prompt_tokens_total: counters.promptTokens,
    generation_tokens_total: counters.generatedTokens,
    ...(draftTokens && {
      spec_decode_num_drafts_total: counters.drafts,
      spec_decode_num_draft_tokens_total: counters.drafts * draftTokens,
      spec_decode_num_accepted_tokens_total: counters.acceptedTokens,
    }),
  };
  const lines = Object.entries(values).flatMap(([name, value]) => [
    `# TYPE vllm:${name} ${name.endsWith("_total") ? "counter" : "gauge"}`,
    `vllm:${name}{model_name=${JSON.stringify(models[0])}} ${value}`,
  ]);
  return `${lines.join("\n")}\n`;
}
