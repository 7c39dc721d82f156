import type { Failure, RequestRecord } from "../record.ts";
import type { TargetCounters } from "../targets/target.ts";
import { counted, grouped, percent } from "../words.ts";
import type { Figures } from "./figures.ts";

export interface Evidence {
  records: readonly RequestRecord[];
  figures: Figures;
  counters: TargetCounters | undefined;
}

const CAUSES_SHOWN = 5;
/** Real conversations share a few opening words by chance, which moves no figure. */
const CACHE_WARM_SHARE = 0.01;
/** The requests needed for one of them to lie beyond the percentile. */
const SAMPLES_NEEDED = { p90: 10, p95: 20, p99: 100 };

function failuresOf(records: readonly RequestRecord[]): Failure[] {
  return records.flatMap((record) => (record.outcome === "failed" ? [record.error] : []));
}

function errors({ records }: Evidence): string | undefined {
  const failures = failuresOf(records);
  if (failures.length === 0) return undefined;
  const groups = new Map<string, { count: number; example: Failure }>();
  for (const failure of failures) {
    // Messages that differ only in their numbers have one cause.
    const key = `${failure.cause} ${failure.message.replace(/\d[\d,]*/g, "N")}`;
    const group = groups.get(key) ?? { count: 0, example: failure };
    group.count++;
    groups.set(key, group);
  }
  const lines = [...groups.values()]
    .sort((a, b) => b.count - a.count)
    .slice(0, CAUSES_SHOWN)
    .map(({ count, example }) => `${grouped(count)} x ${example.cause}: ${example.message}`);
  if (groups.size > CAUSES_SHOWN)
    lines.push(`and ${counted(groups.size - CAUSES_SHOWN, "more cause")}; --records saves each`);
  const share = `${grouped(failures.length)} of ${counted(records.length, "request")}`;
  return [`${share} failed; latency and throughput leave them out.`, ...lines].join("\n");
}

function shortOutput({ records }: Evidence): string | undefined {
  const count = failuresOf(records).filter(({ cause }) => cause === "short-output").length;
  if (count === 0) return undefined;
  return (
    `${counted(count, "answer")} ended before the asked length, so less work was done than was asked for. ` +
    "Compare askedTokens and outputTokens in --records to see which."
  );
}

function cacheWarm({ figures: { tokens } }: Evidence): string | undefined {
  if (tokens.cached === 0 || tokens.cached < CACHE_WARM_SHARE * tokens.input) return undefined;
  return (
    `${counted(tokens.cached, "prompt token")} (${percent(tokens.cached / tokens.input)}) came from the prefix cache, ` +
    "which flatters TTFT and throughput. Use prompts that differ, or --prefix-cache-tokens 0."
  );
}

function kvThrash({ counters }: Evidence): string | undefined {
  if (!counters?.preemptions) return undefined;
  return (
    `The cache ran out: ${counted(counters.preemptions, "preemption")}, and ` +
    `${counted(counters.recomputedTokens, "token")} computed again. ` +
    "Lower the concurrency, or raise --cache-max-entry-count or --cache-blocks."
  );
}

function fewSamples({ figures: { requests } }: Evidence): string | undefined {
  const weak = Object.entries(SAMPLES_NEEDED).filter(([, needed]) => requests.completed < needed);
  if (requests.completed === 0 || weak.length === 0) return undefined;
  const names = new Intl.ListFormat("en-GB").format(weak.map(([name]) => name));
  return `Too few requests (${requests.completed}) to estimate ${names}. Run at least ${SAMPLES_NEEDED.p99} with -n.`;
}

/** `doubtsFigures` is false where a finding describes the target truly, or marks only one figure. */
const CHECKS = {
  errors: { describe: errors, doubtsFigures: true },
  "short-output": { describe: shortOutput, doubtsFigures: true },
  "cache-warm": { describe: cacheWarm, doubtsFigures: true },
  "kv-thrash": { describe: kvThrash, doubtsFigures: false },
  "few-samples": { describe: fewSamples, doubtsFigures: false },
};

export interface Finding {
  code: keyof typeof CHECKS;
  message: string;
}

export function findingsOf(evidence: Evidence): Finding[] {
  return (Object.keys(CHECKS) as Finding["code"][]).flatMap((code) => {
    const message = CHECKS[code].describe(evidence);
    return message === undefined ? [] : [{ code, message }];
  });
}

export function doubtsFigures({ code }: Finding): boolean {
  return CHECKS[code].doubtsFigures;
}
