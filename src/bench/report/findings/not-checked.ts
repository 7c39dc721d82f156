// `valid` covers only the checks that could be made, so the others are listed beside it.
import { counted } from "../../words.ts";
import { CHECKED_OUTPUTS } from "./bad-output.ts";
import type { HitRate } from "./cache.ts";
import { type Evidence, ranInProcess } from "./evidence.ts";
import { DOUBTED_SHARE } from "./token-counts.ts";

export interface CheckNotMade {
  /** The finding that the check could have raised. */
  code: string;
  reason: string;
}

export const COUNTERS_FELL =
  "The counters on its metrics page fell or changed process, as when several replicas answer at one URL or the server restarts, so " +
  "they are not used. Give --metrics-url one replica's page.";

/** What the detectors could not see. The numbers count completed requests. */
interface BlindSpots {
  reportsCachedTokens: boolean;
  hitRate: HitRate | undefined;
  unconfirmed: number;
  mayStop: number;
  heldToolCalls: number;
}

function describeUncheckedOutputs({ metrics }: Evidence): string {
  const reasons = (Object.keys(CHECKED_OUTPUTS) as (keyof typeof CHECKED_OUTPUTS)[]).flatMap((output) => {
    const { cutOff = 0, unchecked = 0 } = metrics[output] ?? {};
    const some = (count: number) => counted(count, CHECKED_OUTPUTS[output]);
    return [
      cutOff > 0 && `The output limit cut off ${some(cutOff)}: raise --max-tokens.`,
      unchecked > 0 && `The schema of ${some(unchecked)} could not be checked.`,
    ];
  });
  return reasons.filter(Boolean).join(" ");
}

export function listChecksNotMade(evidence: Evidence, blindSpots: BlindSpots): CheckNotMade[] {
  const { reportsCachedTokens, hitRate, unconfirmed, mayStop, heldToolCalls } = blindSpots;
  const { run, metrics, serverMetrics } = evidence;
  const { completed } = metrics.requests;
  if (completed === 0 || ranInProcess(evidence)) return [];
  const withoutUsage = (side: "input" | "output") =>
    Object.entries(metrics.tokenSources[side]).reduce(
      (sum, [source, count]) => sum + (source === "usage" ? 0 : count),
      0,
    );
  const hasOutputs = Object.keys(metrics.tokenSources.output).length > 0;
  const noCounter = (what: string) => (serverMetrics?.countersFell ? COUNTERS_FELL : `It has no counter of ${what}.`);
  const isStreamed = run?.streamed !== false;
  const noHitCount = `The server's usage has no cached tokens. ${noCounter("prefix cache hits")}`;
  const reasons = {
    "buffered-stream":
      isStreamed &&
      heldToolCalls > completed / 2 &&
      "Most answers were tool calls that the server did not stream, so their TTFT includes generating them.",
    "short-input":
      withoutUsage("input") > 0 && `The server gave no prompt count for ${counted(withoutUsage("input"), "request")}.`,
    "short-output":
      (run?.expectsShortOutput && "Answers were allowed to stop before their limit.") ||
      (mayStop > 0 &&
        `${counted(mayStop, "answer")} could stop before the limit, as those with tools or a format can.`),
    "token-count":
      (withoutUsage("output") > 0 &&
        `The server gave no output count to check for ${counted(withoutUsage("output"), "request")}.`) ||
      (hasOutputs && !isStreamed && "Answers were not streamed, so their usage was checked only against the limit.") ||
      (unconfirmed >= DOUBTED_SHARE * completed &&
        `${counted(unconfirmed, "answer")} had more tokens than chunks, so throughput and TPOT rest on the server's ` +
          "usage. --tokenizer can count those that have text."),
    "bad-output": describeUncheckedOutputs(evidence),
    "cache-warm": !(run?.expectsCacheHits || reportsCachedTokens || serverMetrics?.prefixCache) && noHitCount,
    "cache-cold": hitRate?.seen === null && noHitCount,
    stall: hasOutputs && !isStreamed && "Answers were not streamed.",
    "kv-thrash":
      hasOutputs &&
      typeof serverMetrics?.preemptions !== "number" &&
      `${isStreamed ? "Only pauses in the streams could show" : "Nothing could show"} the server's preemptions. ` +
        noCounter("them"),
  };
  return Object.entries(reasons).flatMap(([code, reason]) => (reason ? { code, reason } : []));
}
