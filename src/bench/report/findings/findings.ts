import type { RequestRecord } from "../../record.ts";
import { listed } from "../../words.ts";
import { classifyDelivery } from "../delivery.ts";
import type { Timeline } from "../timeline.ts";
import { OutputChecks } from "./answers.ts";
import { CacheHits } from "./cache.ts";
import { ClientLateness } from "./client-lag.ts";
import type { Detector, Evidence } from "./evidence.ts";
import { Failures } from "./failures.ts";
import { Pauses } from "./pauses.ts";
import { Queueing } from "./queueing.ts";

/**
 * Whether each finding makes a run `suspect`, in the order shown. False where the metrics still describe the target
 * truly.
 */
const MAKES_SUSPECT = {
  "fd-limit": true,
  errors: true,
  "lost-final": true,
  "client-lag": true,
  "buffered-stream": true,
  "short-output": true,
  "cache-warm": true,
  serialised: false,
  stall: false,
  "kv-thrash": false,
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
  return `  ${code}: ${message.replaceAll("\n", "\n    ")}`;
}

/** The requests needed for one of them to lie beyond the percentile. */
const SAMPLES_NEEDED = { p90: 10, p95: 20, p99: 100 };

function fewSamples({ run, metrics: { requests } }: Evidence): string | undefined {
  const weak = Object.entries(SAMPLES_NEEDED).filter(([, needed]) => requests.completed < needed);
  if (requests.completed === 0 || weak.length === 0) return undefined;
  const names = listed(weak.map(([name]) => name));
  const how = run?.planned === 0 ? "a longer --duration" : "-n";
  return `Too few requests (${requests.completed}) to estimate ${names}. Run at least ${SAMPLES_NEEDED.p99} in all, with ${how}.`;
}

export class FindingCollector {
  readonly #detectors: Detector[];
  readonly #checks: Record<RunCode, (evidence: Evidence) => string | undefined>;

  constructor(timeline: Timeline) {
    const failures = new Failures();
    const lateness = new ClientLateness();
    const answers = new OutputChecks();
    const cache = new CacheHits();
    const queueing = new Queueing(timeline);
    const pauses = new Pauses(timeline);
    this.#detectors = [failures, lateness, answers, cache, queueing, pauses];
    this.#checks = {
      "fd-limit": (evidence) => failures.fdLimit(evidence),
      errors: (evidence) => failures.errors(evidence),
      "lost-final": () => failures.lostFinal(),
      "client-lag": (evidence) => lateness.clientLag(evidence),
      "buffered-stream": (evidence) => answers.bufferedStream(evidence),
      "short-output": (evidence) => answers.shortOutput(evidence),
      "cache-warm": (evidence) => cache.cacheWarm(evidence),
      serialised: (evidence) => queueing.serialised(evidence),
      stall: (evidence) => pauses.stall(evidence),
      "kv-thrash": (evidence) => pauses.kvThrash(evidence),
      "few-samples": fewSamples,
    };
  }

  add(record: RequestRecord): void {
    const delivery = classifyDelivery(record);
    for (const detector of this.#detectors) detector.add(record, delivery);
  }

  findings(evidence: Evidence): Finding[] {
    return (Object.keys(MAKES_SUSPECT) as RunCode[]).flatMap((code) => {
      const message = this.#checks[code](evidence);
      return message === undefined ? [] : [{ code, message }];
    });
  }
}
