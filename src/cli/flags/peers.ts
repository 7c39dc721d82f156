// The flags of `vllm bench serve`, AIPerf and GuideLLM, and what to write here instead.

const synthetic = (keys: string) => `Use --dataset random:${keys}.`;

const TRANSLATIONS: [flags: string, advice: string][] = [
  ["--base-url --target --host --port", "Use --url."],
  ["--endpoint --custom-endpoint", "Put the route in --url."],
  [
    "--backend --backend-type --endpoint-type --request-type --request-format",
    "Use --protocol, or a full route in --url.",
  ],
  ["--model-names --served-model-name", "Use --model."],
  ["--lora-modules", "Give each record of --dataset its own model."],
  ["--processor", "Use --tokenizer."],
  ["--max-concurrency --num-users", "Use --concurrency."],
  ["--request-rate", "Use --rate."],
  ["--request-rate-mode --arrival-pattern", "Use --arrival."],
  ["--arrival-smoothness --vllm-burstiness", "Use --burstiness."],
  ["--profile --rate-type", "Set the load with --concurrency or --rate, or search for it with llmbench sweep."],
  [
    "--ramp-up-strategy --ramp-up-start-rps --ramp-up-end-rps --request-rate-ramp-duration",
    "Ramp from --rate with --ramp-to.",
  ],
  ["--concurrency-ramp-duration", "Use --stagger."],
  [
    "--request-count --num-requests --max-requests --conversation-num --num-conversations --num-sessions",
    "Use --num-prompts.",
  ],
  ["--benchmark-duration --max-seconds", "Use --duration."],
  ["--constraint", "End a run with --num-prompts or --duration."],
  [
    "--num-warmups --warmup-request-count --num-warmup-requests --warmup-percent",
    "Use --warmup, which counts for each client.",
  ],
  ["--num-profile-runs", "Use --runs."],
  ["--random-seed", "Use --seed."],
  ["--request-timeout-seconds", "Use --timeout."],
  ["--workers-max --max-workers", "Use --workers."],
  ["--connection-reuse-strategy", "Connections are reused, unless you give --no-keep-alive."],
  ["--streaming", "Answers are streamed, unless you give --no-stream."],
  ["--ignore-eos", "EOS is ignored, unless you give --no-ignore-eos."],
  ["--use-server-token-count", "The server's counts are used by default, and --tokenizer checks them."],
  ["--cache-bust", "Cache busting is on, unless you give --no-cache-bust."],
  ["--extra-inputs --backend-args --chat-template-kwargs --min-p --logprobs", "Use --extra-body, which takes JSON."],
  ["--frequency-penalty --presence-penalty --repetition-penalty", "Use --extra-body, which takes JSON."],
  ["--dataset-path --input-file --data --public-dataset", "Use --dataset."],
  ["--dataset-name --custom-dataset-type", "Use --dataset. A file's layout is detected."],
  ["--hf-name --hf-split --hf-subset --hf-weka-dataset", "Use --dataset hf://datasets/OWNER/NAME/FILE."],
  ["--data-column-mapper", "Use --column."],
  ["--disable-shuffle --dataset-sampling-strategy", "Use --no-shuffle."],
  ["--no-oversample --allow-dataset-wrap", "Records are used again only under --repeat."],
  [
    "--random-input-len --input-len --isl --synthetic-input-tokens-mean --prompt-input-tokens-mean",
    synthetic("in=512,out=128"),
  ],
  ["--random-output-len --osl --output-tokens-mean --prompt-output-tokens-mean", synthetic("in=512,out=128")],
  [
    "--isl-stddev --synthetic-input-tokens-stddev --osl-stddev --output-tokens-stddev",
    synthetic("in=512~50,out=128~10"),
  ],
  ["--random-range-ratio", synthetic("in=256..768,out=64..192")],
  ["--output-len --custom-output-len --sharegpt-output-len --hf-output-len", "Use --max-tokens."],
  [
    "--random-prefix-len --prefix-repetition-prefix-len --prefix-repetition-num-prefixes --prefix-prompt-length " +
      "--prompt-prefix-length --num-prefix-prompts --prefix-prompt-pool-size --shared-system-prompt-length",
    synthetic("in=512,out=128,prefix=1000,prefixes=8"),
  ],
  [
    "--random-mm-base-items-per-request --random-mm-bucket-config --image-batch-size --image-width-mean --image-height-mean",
    synthetic("in=64,out=64,images=2,image-size=512x512"),
  ],
  ["--conversation-turn-mean --session-turns-mean", "Use --turns."],
  ["--conversation-turn-delay-mean --session-turn-delay-mean", "Use --think-time, with a unit such as 500ms."],
  ["--inter-turn-delay-cap-seconds", "Use --max-think-time."],
  ["--fixed-schedule --self-timed", "A file's own times are kept, unless you give --rate."],
  ["--synthesis-speedup-ratio --replay-speedup", "Use --speed."],
  ["--request-cancellation-rate", "Use --cancel-rate, from 0 to 1."],
  ["--goodput", "Use --slo, as in --slo ttft:500,tpot:50."],
  ["--max-errors --failed-request-threshold", "Use --max-error-rate, from 0 to 1."],
  ["--percentile-metrics --metric-percentiles", "Every latency has p50, p90, p95 and p99. For others, use --records."],
  ["--server-metrics", "Use --metrics-url."],
  [
    "--save-result --result-dir --artifact-dir --output-artifact-dir --output-dir",
    "Every run is saved in --results-dir.",
  ],
  ["--result-filename --profile-export-file --output --output-path", "Use --json, --csv, --html or --markdown."],
  ["--save-detailed --export-level", "Use --records."],
  ["--append-result", "Use --append, for the CSV."],
  ["--metadata", "Name the run with --label."],
];

export const PEER_FLAGS: Record<string, string> = Object.fromEntries(
  TRANSLATIONS.flatMap(([flags, advice]) => flags.split(" ").map((flag) => [flag, advice])),
);
