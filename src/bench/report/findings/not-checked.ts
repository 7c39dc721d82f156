// `valid` covers only the checks that could be made, so the others are listed beside it.
import { counted } from "../../words.ts";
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

export function listChecksNotMade(
  evidence: Evidence,
  reportsCachedTokens: boolean,
  unconfirmed: number,
): CheckNotMade[] {
  const { run, metrics, serverMetrics } = evidence;
  const { completed } = metrics.requests;
  if (completed === 0 || ranInProcess(evidence)) return [];
  const withoutUsage = (side: "input" | "output") => completed - (metrics.tokenSources[side].usage ?? 0);
  const noCounter = (what: string) => (serverMetrics?.countersFell ? COUNTERS_FELL : `It has no counter of ${what}.`);
  const isStreamed = run?.streamed !== false;
  const reasons = {
    "short-input":
      withoutUsage("input") > 0 && `The server gave no prompt count for ${counted(withoutUsage("input"), "request")}.`,
    "short-output": run?.expectsShortOutput && "Answers were allowed to stop before their limit.",
    "token-count":
      (withoutUsage("output") > 0 &&
        `The server gave no output count to check for ${counted(withoutUsage("output"), "request")}.`) ||
      (!isStreamed && "Answers were not streamed, so their usage was checked only against the limit.") ||
      (unconfirmed >= DOUBTED_SHARE * completed &&
        `${counted(unconfirmed, "answer")} had more tokens than chunks, so throughput and TPOT rest on the server's ` +
          "usage. --tokenizer can count those that have text."),
    "cache-warm":
      !(run?.expectsCacheHits || reportsCachedTokens || serverMetrics?.prefixCache) &&
      `The server's usage has no cached tokens. ${noCounter("prefix cache hits")}`,
    stall: !isStreamed && "Answers were not streamed.",
    "kv-thrash":
      typeof serverMetrics?.preemptions !== "number" &&
      `${isStreamed ? "Only pauses in the streams could show" : "Nothing could show"} the server's preemptions. ` +
        noCounter("them"),
  };
  return Object.entries(reasons).flatMap(([code, reason]) => (reason ? { code, reason } : []));
}
