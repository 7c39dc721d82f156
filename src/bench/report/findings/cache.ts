import type { RequestRecord } from "../../record.ts";
import { counted, percent } from "../../words.ts";
import { adviceFor } from "./advice.ts";
import type { Detector, Evidence } from "./evidence.ts";

/** Real conversations share a few opening words by chance, which moves no metric. */
const WARM_SHARE = 0.01;
/** A server's chat template opens every prompt alike, with up to about this many tokens. No workload can avoid that. */
const TEMPLATE_TOKENS = 80;
/** BOS, and a first word that is the same by chance. */
const CHANCE_TOKENS = 4;
/** A prompt has at least this share of the tokens that its characters suggest. */
const LEAST_OF_ESTIMATE = 0.7;

/** How many of a request's hits a chat template can explain. */
function templateTokens({ tokenSource, inputSource, inputTokens, ownTokens = 0 }: RequestRecord): number {
  if (tokenSource === "engine") return 0;
  // Without the server's count of the prompt, the template's length is unknown. llama.cpp gives its hits even then.
  if ((inputSource ?? tokenSource) !== "usage") return TEMPLATE_TOKENS;
  return Math.min(TEMPLATE_TOKENS, Math.max(CHANCE_TOKENS, inputTokens - LEAST_OF_ESTIMATE * ownTokens));
}

export class CacheHits implements Detector {
  #beyondTemplates = 0;
  #reported = false;

  /** Whether any usage gave a number of cached tokens. */
  get isReported(): boolean {
    return this.#reported;
  }

  add(record: RequestRecord): void {
    const { outcome, cachedTokens } = record;
    if (outcome !== "completed" || cachedTokens === undefined) return;
    this.#reported = true;
    if (cachedTokens > templateTokens(record)) this.#beyondTemplates += cachedTokens;
  }

  cacheWarm(evidence: Evidence): string | undefined {
    const { run, metrics, serverMetrics } = evidence;
    if (run?.expectsCacheHits || metrics.requests.completed === 0) return undefined;
    const counter = this.#reported ? undefined : serverMetrics?.prefixCache;
    const { hits, queries } = counter ?? { hits: metrics.tokens.cached, queries: metrics.tokens.input };
    const beyondTemplates = counter ? hits - TEMPLATE_TOKENS * metrics.requests.sent : this.#beyondTemplates;
    if (beyondTemplates <= 0 || beyondTemplates < WARM_SHARE * queries) return undefined;
    const source = counter ? " by the server's metrics, which count other clients too" : "";
    return (
      `${counted(hits, "prompt token")} (${percent(Math.min(1, hits / queries))}) came from the prefix cache${source}. ` +
      `That flatters TTFT and throughput. ${adviceFor("cache-warm", evidence)}`
    );
  }
}
