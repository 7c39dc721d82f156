import { readFile } from "node:fs/promises";
import type { Fields } from "../../../json.ts";
import { describeValue } from "../../describe-value.ts";
import { type AddedToken, mergeAddedTokens, specialIdsOf, type TokenModel } from "../token-model.ts";
import { PIECE_TYPE, parseModelFile } from "./model-file.ts";
import { createProcessor } from "./processor.ts";

const SPECIAL_TYPES = [PIECE_TYPE.unknown, PIECE_TYPE.control];

/** transformers' classes that cut a text at added tokens, and give each part to SentencePiece as it is. */
const PLAIN_CLASS = /^(InternLM2|Llama)Tokenizer(Fast)?$/;

const CONVERT = "Write a tokenizer.json with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)";

function checkConfig({ tokenizer_class: name = "LlamaTokenizer", ...config }: Fields): void {
  if (!PLAIN_CLASS.test(String(name))) throw new Error(`its class ${describeValue(name)} is not supported. ${CONVERT}`);
  for (const key of ["legacy", "add_prefix_space"]) {
    if (config[key] === false) throw new Error(`its config sets ${key} to false, which is not supported. ${CONVERT}`);
  }
}

/** Cuts a text into added tokens, at odd places, and what lies between them. */
function splitter(added: readonly AddedToken[]): RegExp {
  const patterns = added
    .toSorted((a, b) => b.content.length - a.content.length)
    .map(({ content, lstrip, rstrip }) => {
      const literal = content.replace(
        /[^\w]/g,
        (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
      );
      return `${lstrip ? "(?:(?<!\\s)\\s+)?" : ""}${literal}${rstrip ? "\\s*" : ""}`;
    });
  return new RegExp(`(${patterns.join("|")})`);
}

/** An added token replaces the piece that has its id: InternLM2's chat marks are placeholders in its model. */
export async function fromSentencePiece(
  path: string,
  config: Fields,
  namedTokens: Record<string, string>,
): Promise<TokenModel> {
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
  const idOf = (token: string) => addedIds.get(token) ?? (tokens.includes(token) ? tokens.indexOf(token) : undefined);

  function frame(wanted: unknown, key: string): number[] {
    const id = idOf(namedTokens[key] ?? "");
    if (wanted && id === undefined) throw new Error(`it has no ${key} ${describeValue(namedTokens[key])}`);
    return wanted ? [id as number] : [];
  }
  const before = frame(config.add_bos_token ?? true, "bos_token");
  const after = frame(config.add_eos_token, "eos_token");
  const addedToken = splitter(added);
  return {
    encode(text, addSpecialTokens) {
      const ids = text
        .split(addedToken)
        .flatMap((part, at) =>
          at % 2 === 0 ? encodePart(part) : ((addedIds.get(part) ?? addedIds.get(part.trim())) as number),
        );
      return addSpecialTokens ? [...before, ...ids, ...after] : ids;
    },
    idOf,
    tokens,
    specialIds: specialIdsOf(added),
    decoder: {
      type: "Sequence",
      decoders: [{ type: "Metaspace", add_prefix_space: file.normalizer.addDummyPrefix }, { type: "ByteFallback" }],
    },
  };
}
