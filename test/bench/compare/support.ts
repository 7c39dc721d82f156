import { parseRun } from "../../../src/bench/compare/runs.ts";

const load = { kind: "concurrency", staggerMs: 0 };
const SETTINGS = { command: "stress", model: "m", dataset: "chat.json", workload: "abc", concurrency: 8 };

let made = 0;

function spread(ms) {
  return ms === null
    ? null
    : { mean: ms, std: ms / 4, min: ms / 2, p50: ms, p90: 2 * ms, p95: 3 * ms, p99: 4 * ms, max: 5 * ms };
}

/** What `stress --json` saves, later than every result made before. */
export function result({ throughput = 1000, ttft = 100, tpot = 10, settings = {}, ...fields } = {}) {
  return {
    schema: 1,
    verdict: "valid",
    findings: [],
    interrupted: false,
    goodput: null,
    inFlight: { mean: 8, peak: 8 },
    requests: { sent: 100, completed: 100, failed: 0 },
    tokens: { input: 5000, output: 10_000 },
    durationS: 10_000 / throughput,
    rps: throughput / 100,
    outputTokensPerS: throughput,
    totalTokensPerS: 1.5 * throughput,
    ttftMs: spread(ttft),
    tpotMs: spread(tpot),
    itlMs: spread(tpot),
    e2eMs: spread(1100),
    run: { id: `run${++made}`, originMs: Date.UTC(2030, 0, 2, 3, 4, 5) + made / 1000, load },
    settings: { ...SETTINGS, load, stream: true, extraBody: {}, ...settings },
    environment: { cpu: "Zen 3", cores: 2 },
    ...fields,
  };
}

/** Five results within 1% of `fields`. */
export function results({ throughput = 1000, ttft = 100, tpot = 10, ...fields } = {}) {
  return [1, 0.99, 1.01, 0.995, 1.005].map((luck) =>
    result({ throughput: throughput * luck, ttft: ttft && ttft / luck, tpot: tpot && tpot / luck, ...fields }),
  );
}

export function side(name, saved) {
  return { name, runs: saved.map((each, place) => parseRun(each, `${name}/${place + 1}.json`)) };
}
