import type { RequestRecord } from "../../record.ts";
import { counted, grouped, printable } from "../../words.ts";
import { isOneUncountedChunk } from "../delivery.ts";
import { adviceFor } from "./advice.ts";
import type { Detector, Evidence } from "./evidence.ts";

/** A doubt about fewer of the run's tokens or requests than this moves no metric much. */
export const DOUBTED_SHARE = 0.02;
/** A prompt was cut if the server counted less than this share of its least possible length. */
const CUT_SHARE = 0.9;

/** Whether the token counts agree with what was sent and what arrived. */
export class TokenCountChecks implements Detector {
  readonly #cut = { requests: 0, sent: 0, counted: 0, missing: 0, longest: 0 };
  readonly #over = { requests: 0, claimed: 0, tokens: 0 };
  readonly #under = { requests: 0, claimed: 0, tokens: 0 };
  #uncounted = 0;
  #unconfirmed = 0;
  #untimed = 0;
  readonly #unknown = { requests: 0, field: "" };

  /** How many answers have a usage that nothing confirmed. */
  get unconfirmed(): number {
    return this.#unconfirmed;
  }

  add(record: RequestRecord): void {
    if (record.outcome !== "completed") return;
    this.#addInput(record);
    if (record.inputs !== undefined) return;
    const { outputTokens, askedTokens, unexplainedTokens = 0, tokenSource, finishReason, unknownDelta } = record;
    if (unexplainedTokens !== 0) {
      const side = unexplainedTokens > 0 ? this.#over : this.#under;
      side.requests++;
      side.claimed += outputTokens;
      side.tokens += Math.abs(unexplainedTokens);
    }
    const fallsShortOfClaim = tokenSource === "chunks" && finishReason === "length" && outputTokens < askedTokens - 1;
    if (record.uncounted || isOneUncountedChunk(record) || fallsShortOfClaim) this.#uncounted++;
    if (record.unconfirmed) this.#unconfirmed++;
    if (record.chunksMs.length === 0 && record.run.streamed !== false) this.#untimed++;
    if (unknownDelta === undefined) return;
    // The least name is kept, so that the order of the records does not matter.
    if (this.#unknown.requests++ === 0 || unknownDelta < this.#unknown.field) this.#unknown.field = unknownDelta;
  }

  shortInput(evidence: Evidence): string | undefined {
    const { requests, sent, counted: seen, missing, longest } = this.#cut;
    if (requests === 0 || missing < DOUBTED_SHARE * evidence.metrics.tokens.input) return undefined;
    return (
      `The server counted ${counted(seen, "token")} in ${counted(requests, "prompt")} of about ${grouped(sent)}, and ` +
      `at most ${grouped(longest)} in one. It seems to truncate them, which flatters TTFT and throughput. ` +
      adviceFor("short-input", evidence)
    );
  }

  tokenCount({ metrics: { requests, tokens } }: Evidence): string | undefined {
    const [over, under, unknown] = [this.#over, this.#under, this.#unknown];
    const areMany = (count: number, all: number) => count > 0 && count >= DOUBTED_SHARE * all;
    const signs = [
      areMany(over.tokens, tokens.output) &&
        `The usage claims ${counted(over.claimed, "token")} for ${counted(over.requests, "answer")}, but what came ` +
          `holds at most ${grouped(over.claimed - over.tokens)}. Throughput and TPOT rest on that count. The server ` +
          "may be counting the prompt, or reasoning that it neither sends nor reports.",
      areMany(under.tokens, tokens.output) &&
        `The usage claims ${counted(under.claimed, "token")} for ${counted(under.requests, "answer")}, but at least ` +
          `${grouped(under.claimed + under.tokens)} came. Throughput and TPOT rest on that count. Check the server's ` +
          "usage, and that no proxy splits its chunks.",
      areMany(this.#uncounted, requests.completed) &&
        `The tokens of ${counted(this.#uncounted, "answer")} could not be counted: there was no usage, and neither ` +
          "the chunks nor the limit give the count. Add --tokenizer, or have the server report usage.",
      areMany(this.#untimed, requests.completed) &&
        `${counted(this.#untimed, "answer")} had usage but no output to time, so they have no TTFT or TPOT. If the ` +
          "model reasons unseen until the limit, raise --max-tokens.",
      unknown.requests > 0 &&
        `${counted(unknown.requests, "answer")} had deltas with output in "${printable(unknown.field, 80)}", a field ` +
          "that llmbench does not know, so its tokens may be mistimed. Turn that output off, or try another --protocol.",
    ].filter(Boolean);
    return signs.length > 0 ? signs.join("\n") : undefined;
  }

  #addInput({ inputTokens, minInputTokens = 0, ownTokens = minInputTokens }: RequestRecord): void {
    if (inputTokens >= CUT_SHARE * minInputTokens - 1) return;
    const cut = this.#cut;
    cut.requests++;
    cut.sent += ownTokens;
    cut.counted += inputTokens;
    cut.missing += minInputTokens - inputTokens;
    cut.longest = Math.max(cut.longest, inputTokens);
  }
}
