import type { RequestRecord } from "../../record.ts";
import { counted, percent } from "../../words.ts";
import { type Evidence, ranInProcess, type Witness } from "./evidence.ts";

/** Real conversations share a few opening words by chance, which moves no figure. */
const WARM_SHARE = 0.01;
/** A server's chat template opens every prompt alike, with up to about this many tokens. No workload can avoid that. */
const TEMPLATE_TOKENS = 80;
/** From here hits flatter the figures, even if each is short enough to be a template. */
const MOSTLY = 0.5;

function isWarm(hits: number, beyondTemplates: number, prompts: number): boolean {
  return hits > 0 && (beyondTemplates >= WARM_SHARE * prompts || hits >= MOSTLY * prompts);
}

export class CacheHits implements Witness {
  #beyondTemplates = 0;
  #reported = false;

  add({ outcome, cachedTokens, tokenSource }: RequestRecord): void {
    if (outcome !== "completed" || cachedTokens === undefined) return;
    this.#reported = true;
    if (tokenSource === "engine" || cachedTokens > TEMPLATE_TOKENS) this.#beyondTemplates += cachedTokens;
  }

  cacheWarm(evidence: Evidence): string | undefined {
    const { run, figures, serverMetrics } = evidence;
    if (run?.expectsCacheHits || figures.requests.completed === 0) return undefined;
    const counter = this.#reported ? undefined : serverMetrics?.prefixCache;
    const { cached: hits, input: prompts } = counter
      ? { cached: counter.hits, input: counter.queries }
      : figures.tokens;
    const beyondTemplates = counter ? hits - TEMPLATE_TOKENS * figures.requests.sent : this.#beyondTemplates;
    if (!isWarm(hits, beyondTemplates, prompts)) return undefined;
    const advice = ranInProcess(evidence)
      ? "Use prompts that differ, or --prefix-cache-tokens 0."
      : "Use longer prompts that differ from their first word, or turn off the server's prefix cache.";
    return (
      `${counted(hits, "prompt token")} (${percent(Math.min(1, hits / prompts))}) came from the prefix cache` +
      `${counter ? " by the server's metrics" : ""}, which flatters TTFT and throughput. ${advice}`
    );
  }
}
