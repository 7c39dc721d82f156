import { type RequestRecord, toMicrosecond } from "../record.ts";
import { type OutputEvidence, reconcileOutput } from "../targets/reconcile.ts";
import type { Reply } from "../targets/target.ts";
import type { BenchTokenizer } from "../workload/types.ts";

/** What the main thread needs to count an output again with `--tokenizer`. */
export interface Recount {
  evidence: OutputEvidence;
  /** Added to a time in `evidence`, it gives the time in the run. */
  shiftMs: number;
}

export function prepareRecount(record: RequestRecord, { evidence, sentMs }: Reply): Recount | undefined {
  return evidence?.text ? { evidence, shiftMs: record.sentMs - sentMs } : undefined;
}

export async function recountTokens(
  record: RequestRecord,
  { evidence, shiftMs }: Recount,
  tokenizer: Pick<BenchTokenizer, "encode">,
): Promise<RequestRecord> {
  const { text = "" } = evidence;
  // Invalid UTF-8 was replaced on the way, so such text says nothing about the server's own count.
  if (evidence.usage.output !== undefined && text.includes("\uFFFD")) return record;
  const { length } = await tokenizer.encode(text, { addSpecialTokens: false });
  const output = reconcileOutput({ ...evidence, tokenized: length });
  const inputSource = record.inputSource ?? (record.tokenSource as "usage");
  return {
    ...record,
    uncounted: undefined,
    ...output,
    chunksMs: output.chunksMs.map((ms) => toMicrosecond(ms + shiftMs)),
    inputSource: inputSource === output.tokenSource ? undefined : inputSource,
  };
}
