import { InputError } from "../../errors.ts";
import { seededRandom } from "../../random.ts";
import { type DatasetFile, readExchanges } from "../datasets/file.ts";
import { countSkip, describeSkips, type SkipCounts } from "../datasets/skips.ts";
import { counted, grouped } from "../words.ts";
import { fingerprintOf } from "./fingerprint.ts";
import { type TokenizedExchange, tokenizeWithin } from "./length-filter.ts";
import type { WorkloadPlan } from "./plan.ts";
import { DEFAULT_COUNT, DEFAULT_LIMITS, type LengthLimits, type WorkloadOptions } from "./types.ts";

/** Shuffles from the front, so a smaller sample is the start of a larger one with the same seed. */
function* shuffled<T>(items: readonly T[], seed: number): Generator<T> {
  const random = seededRandom(seed);
  const rest = [...items];
  for (let at = 0; at < rest.length; at++) {
    const pick = at + Math.floor(random() * (rest.length - at));
    yield rest[pick] as T;
    rest[pick] = rest[at] as T;
  }
}

export function limitsOf(options: Partial<LengthLimits> & { sessionLen?: number | undefined }): LengthLimits {
  return {
    maxPromptLen: options.maxPromptLen ?? DEFAULT_LIMITS.maxPromptLen,
    maxTotalLen: Math.min(options.maxTotalLen ?? DEFAULT_LIMITS.maxTotalLen, options.sessionLen ?? Infinity),
  };
}

async function drawUsable(file: DatasetFile, wanted: number, options: WorkloadOptions) {
  const { tokenizer, seed = 0, shuffle = true, onProgress } = options;
  if (!tokenizer) {
    throw new InputError(
      `The model has no tokenizer to read ${file.name} with. Add --tokenizer, or use a shape like random:in=512,out=128.`,
    );
  }
  const limits = limitsOf(options);
  const usable: TokenizedExchange[] = [];
  const skipped: SkipCounts = { ...file.skipped };
  let drawn = 0;
  const progress = { label: "Sampling", total: Math.min(wanted, file.exchanges.length), unit: "steps" } as const;
  for await (const exchange of readExchanges(file.name, shuffle ? shuffled(file.exchanges, seed) : file.exchanges)) {
    drawn++;
    const tokenized = await tokenizeWithin(limits, tokenizer, exchange);
    if (typeof tokenized === "string") countSkip(skipped, tokenized);
    else if (usable.push(tokenized) === wanted) break;
    onProgress?.({ ...progress, done: usable.length, finished: false });
  }
  onProgress?.({ ...progress, done: usable.length, finished: true });
  return { usable, skipped, drawn };
}

function tooFew(file: DatasetFile, wanted: number, available: string): InputError {
  return new InputError(
    `-n asks for ${grouped(wanted)} prompts, but ${file.name} has ${available}. Lower -n, or add --repeat to use them again.`,
  );
}

export async function sampledWorkload(file: DatasetFile, options: WorkloadOptions): Promise<WorkloadPlan> {
  const wanted = options.count ?? DEFAULT_COUNT;
  const mustSuffice = options.count !== undefined && !options.repeat;
  // The exact number of usable records is not worth tokenizing a large file for.
  if (mustSuffice && wanted > file.exchanges.length && file.exchanges.length > DEFAULT_COUNT) {
    throw tooFew(file, wanted, `at most ${counted(file.exchanges.length, "usable record")}`);
  }
  const { usable, skipped, drawn } = await drawUsable(file, wanted, options);
  const skips = describeSkips(skipped);
  if (usable.length === 0) throw new InputError([`${file.name} has no usable record. Skipped:`, ...skips].join("\n"));
  const available = counted(usable.length, "usable record");
  if (mustSuffice && usable.length < wanted) throw tooFew(file, wanted, available);

  const count = options.repeat ? wanted : usable.length;
  const repeatedPrompts = count - new Set(usable.map(({ promptIds }) => fingerprintOf([promptIds]))).size;
  const notices: string[] = [];
  if (options.sessionLen && (options.maxTotalLen ?? 0) > options.sessionLen) {
    notices.push(`--max-total-len is lowered to the session length, ${grouped(options.sessionLen)}.`);
  }
  if (skips.length > 0) {
    const scope = drawn < file.exchanges.length ? ` (lengths were checked only in the ${grouped(drawn)} drawn)` : "";
    notices.push([`Skipped in ${file.name}${scope}:`, ...skips].join("\n"));
  }
  if (count < wanted) {
    notices.push(`${file.name} has ${available}, fewer than the default -n of ${grouped(wanted)}. Using them all.`);
  }
  return {
    source: { kind: "list", usable },
    facts: {
      count,
      requestCount: count,
      multiTurn: false,
      timed: false,
      exactLengths: true,
      expectsCacheHits: false,
      fingerprint: fingerprintOf([`${count}`, ...usable.flatMap((each) => [each.promptIds, `${each.outputTokens}`])]),
      repeatedPrompts,
      notices,
    },
  };
}
