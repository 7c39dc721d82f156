import { type Evidence, ranInProcess } from "./evidence.ts";

/** By `software`, in lower case. `engine` is a run in this process. */
type Advice = { other: string } & Record<string, string>;

const ADVICE = {
  serialised: {
    engine: "Raise --max-batch-size, or --cache-max-entry-count if the cache was full.",
    llmbench: "Raise the server's --max-batch-size, or its --cache-max-entry-count if the cache was full.",
    triton:
      "Raise instance_group's count (bls_instance_count, 1 by default) in tensorrt_llm_bls/config.pbtxt to the " +
      "batch size, or call the ensemble model instead (--model ensemble).",
    vllm: "Raise vLLM's --max-num-seqs, or its --gpu-memory-utilization if the KV cache was full.",
    sglang: "Raise SGLang's --max-running-requests, or its --mem-fraction-static if the KV cache was full.",
    lmdeploy: "Raise lmdeploy's --max-batch-size, or its --cache-max-entry-count if the KV cache was full.",
    "llama.cpp": "Raise llama-server's --parallel, and its --ctx-size with it.",
    ollama: "Raise OLLAMA_NUM_PARALLEL, which is 1 by default.",
    tgi: "Raise TGI's --max-batch-size or --max-batch-total-tokens.",
    mii:
      "MII's REST gateway takes restful_processes requests at once (32 by default), and its gRPC balancer 256. " +
      "Raise the first, use gRPC, or add replicas (replica_num).",
    trtllm:
      "Raise trtllm-serve's --max_batch_size, or its --kv_cache_free_gpu_memory_fraction if the KV cache was full.",
    other: "Raise the server's batch size or slots, and look for a gateway in front of it with too few workers.",
  },
  "kv-thrash": {
    engine: "Lower the concurrency, or raise --cache-max-entry-count or --cache-blocks.",
    llmbench: "Lower the load, or raise the server's --cache-max-entry-count or --cache-blocks.",
    vllm: "Lower the load or vLLM's --max-num-seqs, or raise its --gpu-memory-utilization.",
    sglang: "Lower the load, or raise SGLang's --schedule-conservativeness or --mem-fraction-static.",
    lmdeploy: "Lower the load or lmdeploy's --max-batch-size, or raise its --cache-max-entry-count.",
    "llama.cpp": "Lower the load or llama-server's --parallel, or raise its --ctx-size.",
    triton:
      "Lower the load, or in tensorrt_llm/config.pbtxt raise kv_cache_free_gpu_mem_fraction or set " +
      "batch_scheduler_policy to guaranteed_no_evict.",
    trtllm: "Lower the load, or raise trtllm-serve's --kv_cache_free_gpu_memory_fraction.",
    other: "Lower the load, or give the server's KV cache more memory.",
  },
  "short-output": {
    engine: "Compare askedTokens and outputTokens in --records to see which.",
    tgi: "TGI has no ignore_eos, so use prompts that draw long answers, or a lower --max-tokens.",
    ollama: "Ollama has no ignore_eos, so use prompts that draw long answers, or a lower --max-tokens.",
    "llama.cpp":
      "Each of llama-server's slots may have too little context: raise its --ctx-size, or lower --max-tokens.",
    other: "The server may ignore ignore_eos, or cap the length. Lower --max-tokens, or raise the server's limit.",
  },
  "short-input": {
    ollama: "Raise OLLAMA_CONTEXT_LENGTH, or the model's num_ctx.",
    "llama.cpp": "Raise llama-server's --ctx-size, which its --parallel slots share, and turn off --context-shift.",
    vllm: "Drop truncate_prompt_tokens from the request, and raise vLLM's --max-model-len.",
    sglang: "Start SGLang without --allow-auto-truncate, and raise its --context-length.",
    tgi: "Raise TGI's --max-input-tokens.",
    lmdeploy: "Raise lmdeploy's --session-len.",
    other: "Raise the server's context length (in Ollama, OLLAMA_CONTEXT_LENGTH), or send shorter prompts.",
  },
  "long-output": {
    engine: "Compare askedTokens and outputTokens in --records to see which.",
    other: `The server may ignore max_tokens. To send max_completion_tokens, add --extra-body '{"max_tokens": null}'.`,
  },
  "cache-warm": {
    engine: "Use prompts that differ, or --prefix-cache-tokens 0.",
    llmbench: "Start the server with --prefix-cache-tokens 0.",
    vllm: "Start vLLM with --no-enable-prefix-caching.",
    sglang: "Start SGLang with --disable-radix-cache.",
    lmdeploy: "Start lmdeploy without --enable-prefix-caching.",
    "llama.cpp": `Add --extra-body '{"cache_prompt": false}'.`,
    triton: "Set enable_kv_cache_reuse to false in tensorrt_llm/config.pbtxt.",
    other: "Turn off the server's prefix cache, or look for a long system prompt that it puts before each request.",
  },
  "cache-cold": {
    engine: "Raise --prefix-cache-tokens.",
    llmbench: "Raise the server's --prefix-cache-tokens.",
    vllm: "Check that vLLM has --enable-prefix-caching, and a KV cache with room for the prefixes.",
    sglang: "Start SGLang without --disable-radix-cache, and check that its KV cache has room for the prefixes.",
    lmdeploy: "Start lmdeploy with --enable-prefix-caching.",
    "llama.cpp": "llama-server keeps one prompt a slot: raise its --parallel or --cache-ram.",
    triton: "Set enable_kv_cache_reuse to true in tensorrt_llm/config.pbtxt.",
    anthropic: "Anthropic's API caches only prefixes that the request marks with cache_control.",
    other: "Check that the prefix cache is on and large enough, and that a router sends a prefix to the same replica.",
  },
} satisfies Record<string, Advice>;

export function adviceFor(code: keyof typeof ADVICE, evidence: Evidence): string {
  const advice: Advice = ADVICE[code];
  const { software = "", protocol = "" } = evidence.server ?? {};
  const names = ranInProcess(evidence) ? ["engine"] : [software.toLowerCase(), protocol.replace(/-.*/, "")];
  return advice[names.find((name) => Object.hasOwn(advice, name)) ?? "other"] as string;
}
