import { readFile } from "node:fs/promises";
import { describeValue } from "../../../errors.ts";
import type { Fields } from "../../../json.ts";
import { createAddedTokenSplitter, listSpecialIds, mergeAddedTokens } from "../added-tokens.ts";
import type { TokenizerBackend } from "../backend.ts";
import { PIECE_TYPE, parseModelFile } from "./model-file.ts";
import { createProcessor } from "./processor.ts";

const SPECIAL_TYPES = [PIECE_TYPE.unknown, PIECE_TYPE.control];

/** These transformers classes split text at added tokens and pass each part to SentencePiece unchanged. */
const SUPPORTED_CLASS = /^(InternLM2|Llama)Tokenizer(Fast)?$/;

const CONVERSION_HINT =
  "Write a tokenizer.json with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)";

function checkConfig({ tokenizer_class: name = "LlamaTokenizer", ...config }: Fields): void {
  if (!SUPPORTED_CLASS.test(String(name)))
    throw new Error(`its class ${describeValue(name)} is not supported. ${CONVERSION_HINT}`);
  for (const key of ["legacy", "add_prefix_space"]) {
    if (config[key] === false)
      throw new Error(`its config sets ${key} to false, which is not supported. ${CONVERSION_HINT}`);
  }
}

/** An added token replaces the piece that has its id. InternLM2 turns placeholder pieces into chat markers that way. */
export async function loadSentencePieceBackend(
  path: string,
  config: Fields,
  namedTokens: Record<string, string>,
): Promise<TokenizerBackend> {
  checkConfig(config);
  const file = parseModelFile(await readFile(path));
  const encodePart = createProcessor(file);
  const controls = file.pieces.flatMap(({ text, type }, id) =>
    SPECIAL_TYPES.includes(type) ? { id, content: text, special: true } : [],
  );
  const added = mergeAddedTokens(controls, config);
  const tokens = file.pieces.map(({ text }) => text);
  for (const { id, content } of added) tokens[id] = content;
  const addedIds = new Map(added.map(({ id, content }) => [content, id]));
  const findId = (token: string) => addedIds.get(token) ?? (tokens.includes(token) ? tokens.indexOf(token) : undefined);

  function findOptionalToken(wanted: unknown, key: string): number[] {
    const id = findId(namedTokens[key] ?? "");
    if (wanted && id === undefined) throw new Error(`it has no ${key} ${describeValue(namedTokens[key])}`);
    return wanted ? [id as number] : [];
  }
  const splitAdded = createAddedTokenSplitter(added);
  return {
    encode: (text, output) => splitAdded(text, output.push, (part) => encodePart(part, output)),
    prefixIds: findOptionalToken(config.add_bos_token ?? true, "bos_token"),
    suffixIds: findOptionalToken(config.add_eos_token, "eos_token"),
    findId,
    tokens,
    specialIds: listSpecialIds(added),
    decoder: {
      type: "Sequence",
      decoders: [{ type: "Metaspace", add_prefix_space: file.normalizer.addDummyPrefix }, { type: "ByteFallback" }],
    },
  };
}
