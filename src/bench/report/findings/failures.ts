import { fileLimitMessage } from "../../open-files.ts";
import { type Failure, type FailureCause, KEY_REFUSED, type RequestRecord } from "../../record.ts";
import { counted, grouped, printable } from "../../words.ts";
import type { Detector, Evidence } from "./evidence.ts";
import { RATE_LIMITED } from "./rate-limit.ts";

const CAUSES_SHOWN = 5;
/** A server may word every failure differently. Past this many wordings, new ones are grouped by cause alone. */
const MAX_GROUPS = 1000;
const MAX_MESSAGE_LENGTH = 400;

const NEXT_STEPS: [cause: RegExp, step: string][] = [
  [KEY_REFUSED, "Check the API key."],
  [/^http-503$|^grpc-RESOURCE_EXHAUSTED$/, "The server is shedding load: lower the load, or raise its limits."],
  [/^http-(400|413|422)$|^grpc-INVALID_ARGUMENT$/, "Check that prompts and --max-tokens fit the server's context."],
  [/^http-50[24]$/, "A proxy lost the server or gave up on it: check the logs of both, and the proxy's timeout."],
  [/^connect(ion)?$/, "Check that the server is still up, and how many connections it allows."],
  [/^timeout$/, "Lower the load, or raise --timeout."],
  [/^(server|empty|malformed|http-5\d\d|grpc-.*)$/, "See the server's log."],
];

interface Group {
  count: number;
  /** The earliest in the workload, so that the order of the records does not matter. */
  example: Failure;
  index: number;
}

export class Failures implements Detector {
  readonly #groups = new Map<string, Group>();
  readonly #byCause = new Map<FailureCause, number>();
  readonly #lost = { hung: 0, whole: 0 };

  add(record: RequestRecord): void {
    if (record.outcome !== "failed") return;
    const { error, index } = record;
    const { cause } = error;
    this.#byCause.set(cause, this.#countOf(cause) + 1);
    if (cause === RATE_LIMITED) return;
    if (cause === "lost-final" && error.timedOut) this.#lost.hung++;
    if (cause === "lost-final" && record.outputTokens >= record.askedTokens) this.#lost.whole++;

    const example = { cause, message: printable(error.message, MAX_MESSAGE_LENGTH) };
    // Messages that differ only in their numbers or ids have one cause.
    let key = `${cause} ${example.message.replace(/[\da-f][\da-f-]{7,}|\d[\d,]*/gi, "N")}`;
    if (!this.#groups.has(key) && this.#groups.size >= MAX_GROUPS) key = cause;
    const group = this.#groups.get(key) ?? { count: 0, example, index };
    group.count++;
    if (index < group.index) Object.assign(group, { example, index });
    this.#groups.set(key, group);
  }

  errors({ metrics: { requests } }: Evidence): string | undefined {
    const failed = requests.failed - this.#countOf(RATE_LIMITED);
    if (failed === 0) return undefined;
    const shown = [...this.#groups.values()]
      .sort((a, b) => b.count - a.count || a.index - b.index)
      .slice(0, CAUSES_SHOWN);
    const lines = shown.map(({ count, example }) => `${grouped(count)} x ${example.cause}: ${example.message}`);
    if (this.#groups.size > CAUSES_SHOWN)
      lines.push(`and ${counted(this.#groups.size - CAUSES_SHOWN, "more cause")}; --records saves each`);
    const steps = shown.flatMap(({ example }) => NEXT_STEPS.find(([cause]) => cause.test(example.cause))?.[1] ?? []);
    const share = `${grouped(failed)} of ${counted(requests.sent, "request")}`;
    return [`${share} failed; latency and throughput leave them out.`, ...lines, ...new Set(steps)].join("\n");
  }

  lostFinal(): string | undefined {
    const count = this.#countOf("lost-final");
    if (count === 0) return undefined;
    const { hung, whole } = this.#lost;
    const ways = [
      hung > 0 && `${grouped(hung)} hung until the timeout`,
      count > hung && `${grouped(count - hung)} closed`,
    ];
    const cause =
      whole > 0
        ? `${grouped(whole)} had every token asked for, so the server dropped its final message. See its log.`
        : "Look in the server's log for a crash or a restart, and at the timeout of any proxy in front of it.";
    return `${counted(count, "stream")} gave tokens but no finish: ${ways.filter(Boolean).join(" and ")}. ${cause}`;
  }

  fdLimit({ fileLimit, run, metrics }: Evidence): string | undefined {
    if (fileLimit) return fileLimitMessage(fileLimit);
    const count = this.#countOf("fd-limit");
    if (count === 0) return undefined;
    const streams = run?.concurrency || (metrics.inFlight?.peak ?? 0) + count;
    return (
      `${counted(count, "request")} failed because this client ran out of open files, through no fault of the ` +
      `server's. Raise the limit with: ulimit -n ${2 * streams + 1024}`
    );
  }

  #countOf(cause: FailureCause): number {
    return this.#byCause.get(cause) ?? 0;
  }
}
