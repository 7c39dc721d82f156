import { InputError } from "../../errors.ts";
import { badSyntheticDataset, type Lengths, type SyntheticDataset } from "../datasets/synthetic.ts";
import { counted, grouped } from "../words.ts";
import { drawLengths, type SyntheticSource } from "./sources.ts";
import type { SpecOptions, WorkloadSpec } from "./spec.ts";
import { computeFingerprint } from "./spec.ts";
import { buildPromptConfig } from "./synthetic-prompt.ts";
import { DEFAULT_COUNT } from "./types.ts";

/** Repeats among prompts of varied lengths are looked for in so many requests. */
const MAX_SEARCHED = 1e6;

function formatLengths({ min, max, normal }: Lengths): string {
  if (normal) return `${normal.mean}~${normal.deviation}`;
  return min === max ? `${min}` : `${min}..${max}`;
}

function checkFits(
  { name, input, output, prefix }: SyntheticSource["synthetic"],
  turns: number,
  options: SpecOptions,
): void {
  if (turns === Infinity) throw new InputError(`${name} has no last turn. Give --turns a number.`);
  const { sessionLen = Infinity, remote, maxTokens } = options;
  const longest = prefix + turns * (input.max + output.max);
  if (longest <= sessionLen) return;
  const isFixed = input.min + output.min === input.max + output.max;
  const flags = [maxTokens && `--max-tokens ${maxTokens}`, turns > 1 && `--turns ${turns}`].filter(Boolean);
  const asked = flags.length > 0 ? `${name}, with ${flags.join(" and ")},` : name;
  const fixes = [
    remote ? "Give --dataset shorter lengths" : "Shorten the lengths",
    flags.length > 0 && `lower ${flags.length > 1 ? "those flags" : "that flag"}`,
    !remote && "raise --session-len if the model allows",
  ];
  const fix = fixes.filter(Boolean).join(", or ");
  throw new InputError(
    `${asked} needs ${isFixed ? "" : "up to "}${grouped(longest)} tokens a ${turns > 1 ? "conversation" : "request"}, ` +
      `but the context length is ${grouped(sessionLen)}. ${fix}.`,
  );
}

/** Only prompts of a token or two can run out. */
function repeatsIn(source: SyntheticSource, count: number): number {
  const { synthetic, promptConfig } = source;
  const added = synthetic.prefix > 0 ? 0 : promptConfig.addedTokens;
  const kindsOf = (length: number) => promptConfig.pool.length ** Math.max(1, length - added);
  const fewest = kindsOf(synthetic.input.min);
  if (count <= fewest || fewest > 2 ** 32) return 0;
  if (synthetic.input.min === synthetic.input.max) return count - fewest;
  const seen = new Set<string>();
  let short = 0;
  for (let index = 0; index < Math.min(count, MAX_SEARCHED); index++) {
    const kinds = kindsOf(drawLengths(source, index, 0).inputTokens);
    if (kinds >= Math.min(count, MAX_SEARCHED)) continue;
    short++;
    seen.add(`${kinds} ${index % kinds}`);
  }
  return short - seen.size;
}

/** The dataset with the output lengths that the run asks for. Throws if the target can't take it. */
function fitToTarget(given: SyntheticDataset, { form, maxTokens, turns = 1 }: SpecOptions) {
  const { name } = given;
  if (given.images && form !== "messages") {
    throw new InputError(`${name} has images, and this target takes only text. Use a chat protocol, or drop images=.`);
  }
  if (form === "inputs" && turns > 1) throw new InputError("Embeddings and rerank have no turns. Drop --turns.");
  const length = form === "inputs" ? 0 : maxTokens;
  const output = length === undefined ? given.output : { min: length, max: length };
  if (!output) throw badSyntheticDataset(name, '"out" is missing');
  return { ...given, output };
}

export async function buildSyntheticSpec(given: SyntheticDataset, options: SpecOptions): Promise<WorkloadSpec> {
  const { seed = 0, turns = 1, key, form, api, inputsPerRequest = 1 } = options;
  const synthetic = fitToTarget(given, options);
  const { name, input, output, prefix, prefixes, images } = synthetic;
  checkFits(synthetic, turns, options);
  const source: SyntheticSource = {
    kind: "synthetic",
    synthetic,
    turns,
    seed,
    key,
    promptConfig: await buildPromptConfig(options),
  };
  if (form === "inputs") source.inputsPerRequest = inputsPerRequest;
  const count = options.count ?? options.defaultCount ?? DEFAULT_COUNT;
  const repeats = repeatsIn(source, count);
  if (repeats > 0 && count < Infinity && input.min === input.max && !options.repeat) {
    throw new InputError(
      `${name} has only ${counted(count - repeats, "different prompt")}, and the run needs ` +
        `${grouped(count)}. Lower -n, lengthen the prompts, or add --repeat.`,
    );
  }
  const { pool } = source.promptConfig;
  const extras = [
    (prefix > 0 || turns > 1) && ` ${prefix} ${turns}`,
    prefixes > 1 && ` prefixes ${prefixes}`,
    images && ` images ${images.count} ${images.width} ${images.height}`,
    form === "inputs" && ` ${api} ${inputsPerRequest}`,
  ]
    .filter(Boolean)
    .join("");
  const summary = `random ${formatLengths(input)} ${formatLengths(output)} ${count} ${seed}${extras}`;
  return {
    source,
    count,
    laterTurns: turns > 1 ? count * (turns - 1) : 0,
    fingerprint: computeFingerprint([summary, Array.isArray(pool) ? pool.join() : pool]),
    repeatedPrompts: count < Infinity ? repeats : 0,
    sharesPrefixes: prefix > 0,
    ...(images && { uses: { apis: [], fields: [], parts: ["text", "image_url"], models: [] } }),
    notices: count === Infinity && repeats > 0 ? [`${name} has prompts so short that a long run repeats them.`] : [],
  };
}
