import type { RequestRecord } from "../../record.ts";
import { counted, printable } from "../../words.ts";
import type { Detector, Evidence } from "./evidence.ts";

const MAX_CHANGES = 20;
const MAX_CHANGE_LENGTH = 300;

/** Whether the run sent its dataset as written. */
export class WorkloadChanges implements Detector {
  readonly #requests = new Map<string, number>();

  add({ changed }: RequestRecord): void {
    if (changed !== undefined && (this.#requests.has(changed) || this.#requests.size < MAX_CHANGES))
      this.#requests.set(changed, (this.#requests.get(changed) ?? 0) + 1);
  }

  workloadChanged({ workloadChanges = [] }: Evidence): string | undefined {
    const inRequests = [...this.#requests].map(([change, count]) => `${change} (${counted(count, "request")})`).sort();
    const changes = [...workloadChanges, ...inRequests].map((change) => printable(change, MAX_CHANGE_LENGTH));
    if (changes.length === 0) return undefined;
    return ["The dataset was not sent as written, so the metrics describe other traffic.", ...changes].join("\n");
  }
}

const usedDrafts = ({ serverMetrics, counters }: Evidence) =>
  Boolean(serverMetrics?.speculation || counters?.speculation?.draftTokens);

/** `throughput` always ignores EOS. */
const adviseNaturalEndings = ({ counters }: Evidence) =>
  counters ? "run `llmbench stress --no-ignore-eos` against `llmbench serve`" : "give --no-ignore-eos";

export function syntheticDrafts(evidence: Evidence): string | undefined {
  if (!usedDrafts(evidence) || !evidence.syntheticPrompts) return undefined;
  return (
    "The run used speculative decoding, and these prompts are synthetic. Drafts are accepted at another rate on real " +
    `text, so acceptance, TPOT and throughput may be far off either way. Use real prompts, and ${adviseNaturalEndings(evidence)}.`
  );
}

export function forcedDrafts(evidence: Evidence, wereForced: boolean): string | undefined {
  if (!usedDrafts(evidence) || !wereForced) return undefined;
  // `synthetic-drafts` gives the same advice.
  const advice = evidence.syntheticPrompts ? "" : ` For natural endings, ${adviseNaturalEndings(evidence)}.`;
  return (
    "Answers were forced past EOS, where a model falls into loops. Loops flatter drafts, n-gram drafts most of all, so " +
    `acceptance and speed are likely higher than users will see.${advice}`
  );
}
