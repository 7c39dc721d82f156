import type { RequestRecord } from "../../record.ts";
import { listed, withoutControls } from "../../words.ts";
import { classifyDelivery } from "../delivery.ts";
import { SAMPLES_NEEDED } from "../samples.ts";
import type { Timeline } from "../timeline.ts";
import { BadOutputs } from "./bad-output.ts";
import { Buffering } from "./buffering.ts";
import { CacheHits, type HitRate } from "./cache.ts";
import { ClientLateness } from "./client-lag.ts";
import type { Detector, Evidence } from "./evidence.ts";
import { Failures } from "./failures.ts";
import { type CheckNotMade, listChecksNotMade } from "./not-checked.ts";
import { OutputLengths } from "./output-length.ts";
import { Pauses } from "./pauses.ts";
import { Queueing } from "./queueing.ts";
import { RateLimit } from "./rate-limit.ts";
import { TokenCountChecks } from "./token-counts.ts";
import { forcedDrafts, syntheticDrafts, WorkloadChanges } from "./workload.ts";

/**
 * Whether each finding makes a run `suspect`, in the order shown. False where the metrics still describe the target
 * truly.
 */
const MAKES_SUSPECT = {
  "fd-limit": true,
  errors: true,
  "rate-limited": true,
  "lost-final": true,
  "workload-changed": true,
  "client-lag": true,
  "buffered-stream": true,
  "short-input": true,
  "short-output": true,
  "long-output": true,
  "token-count": true,
  "bad-output": true,
  "output-differs": true,
  unverified: true,
  "cache-warm": true,
  "cache-cold": false,
  serialised: false,
  stall: false,
  "kv-thrash": false,
  "synthetic-drafts": false,
  "forced-drafts": false,
  "few-samples": false,
};

type RunCode = keyof typeof MAKES_SUSPECT;

/** A fault in the saved records, not in their run. It always makes the run `suspect`. */
export interface Caveat {
  code: "cut-off" | "missing-shard" | "clock-skew";
  message: string;
}

export interface Finding {
  code: RunCode | Caveat["code"];
  message: string;
}

export function makesSuspect({ code }: Finding): boolean {
  return MAKES_SUSPECT[code as RunCode] ?? true;
}

/** Formats a finding for the lines under the verdict. */
export function findingText({ code, message }: { code: string; message: string }): string {
  return `  ${code}: ${message.split("\n").map(withoutControls).join("\n    ")}`;
}

function fewSamples({ run, metrics: { requests } }: Evidence): string | undefined {
  const weak = Object.entries(SAMPLES_NEEDED).filter(([, needed]) => requests.completed < needed);
  if (requests.completed === 0 || weak.length === 0) return undefined;
  const names = listed(weak.map(([name]) => name));
  const how = run?.planned === 0 ? "a longer --duration" : "-n";
  return `Too few requests (${requests.completed}) to estimate ${names}. Run at least ${SAMPLES_NEEDED.p99} in all, with ${how}.`;
}

export class FindingCollector {
  readonly #cache: CacheHits;
  readonly #buffering = new Buffering();
  readonly #lengths = new OutputLengths();
  readonly #counts = new TokenCountChecks();
  readonly #detectors: Detector[];
  readonly #checks: Record<RunCode, (evidence: Evidence) => string | undefined>;

  constructor(timeline: Timeline) {
    const failures = new Failures();
    const lateness = new ClientLateness();
    const buffering = this.#buffering;
    const lengths = this.#lengths;
    const counts = this.#counts;
    const cache = new CacheHits(timeline);
    const rateLimit = new RateLimit(timeline);
    const changes = new WorkloadChanges();
    const outputs = new BadOutputs();
    const queueing = new Queueing(timeline);
    const pauses = new Pauses(timeline);
    this.#cache = cache;
    this.#detectors = [
      failures,
      rateLimit,
      changes,
      lateness,
      buffering,
      lengths,
      counts,
      outputs,
      cache,
      queueing,
      pauses,
    ];
    this.#checks = {
      "fd-limit": (evidence) => failures.fdLimit(evidence),
      errors: (evidence) => failures.errors(evidence),
      "rate-limited": (evidence) => rateLimit.rateLimited(evidence),
      "lost-final": () => failures.lostFinal(),
      "workload-changed": (evidence) => changes.workloadChanged(evidence),
      "client-lag": (evidence) => lateness.clientLag(evidence),
      "buffered-stream": (evidence) => buffering.bufferedStream(evidence),
      "short-input": (evidence) => counts.shortInput(evidence),
      "short-output": (evidence) => lengths.shortOutput(evidence),
      "long-output": (evidence) => lengths.longOutput(evidence),
      "token-count": (evidence) => counts.tokenCount(evidence),
      "bad-output": (evidence) => outputs.badOutput(evidence),
      "output-differs": ({ verification }) =>
        verification?.outcome === "differs" ? verification.explanation : undefined,
      unverified: ({ verification }) =>
        verification?.outcome === "inconclusive" ? verification.explanation : undefined,
      "cache-warm": (evidence) => cache.cacheWarm(evidence),
      "cache-cold": (evidence) => cache.cacheCold(evidence),
      // Requests that end while the client is suspended look as if they had waited in a queue.
      serialised: (evidence) => (lateness.wasSuspended(evidence) ? undefined : queueing.serialised(evidence)),
      stall: (evidence) => pauses.stall(evidence),
      "kv-thrash": (evidence) => pauses.kvThrash(evidence),
      "synthetic-drafts": syntheticDrafts,
      "forced-drafts": (evidence) => forcedDrafts(evidence, lengths.wereForced),
      "few-samples": fewSamples,
    };
  }

  add(record: RequestRecord): void {
    const delivery = classifyDelivery(record);
    for (const detector of this.#detectors) detector.add(record, delivery);
  }

  checksNotMade(evidence: Evidence): CheckNotMade[] {
    return listChecksNotMade(evidence, {
      reportsCachedTokens: this.#cache.isReported,
      hitRate: this.hitRate(evidence),
      unconfirmed: this.#counts.unconfirmed,
      mayStop: this.#lengths.mayStop,
      heldToolCalls: this.#buffering.heldToolCalls,
    });
  }

  hitRate(evidence: Evidence): HitRate | undefined {
    return this.#cache.hitRate(evidence);
  }

  findings(evidence: Evidence): Finding[] {
    return (Object.keys(MAKES_SUSPECT) as RunCode[]).flatMap((code) => {
      const message = this.#checks[code](evidence);
      return message === undefined ? [] : [{ code, message }];
    });
  }
}
