import { readFile } from "node:fs/promises";
import { createRequire } from "node:module";
import protobuf from "protobufjs";
import type { Fields } from "../../json.ts";
import { describeValue } from "../describe-value.ts";
import { type AddedToken, mergeAddedTokens, specialIdsOf, type TokenModel } from "./token-model.ts";

/** Google's SentencePiece, compiled to WebAssembly. The package has no types, and cannot list a model's pieces. */
interface Processor {
  load(path: string): Promise<void>;
  encodeIds(text: string): number[];
}

/** The fields that we read of SentencePiece's model format. */
const SCHEMA = `syntax = "proto2";
  message Piece { optional string text = 1; optional int32 type = 3 [default = 1]; }
  message Normalizer { optional bool addDummyPrefix = 3 [default = true]; }
  message Model { repeated Piece pieces = 1; optional Normalizer normalizer = 3; }`;

interface ModelFile {
  pieces: { text: string; type: number }[];
  normalizer: { addDummyPrefix: boolean } | null;
}

/** The types of `<unk>`, and of such pieces as `<s>`. */
const SPECIAL_TYPES = [2, 3];

/** transformers' classes that cut a text at added tokens, and give each part to SentencePiece as it is. */
const PLAIN_CLASS = /^(InternLM2|Llama)Tokenizer(Fast)?$/;

const CONVERT = "Write a tokenizer.json with transformers' AutoTokenizer.from_pretrained(...).save_pretrained(...)";

function checkConfig({ tokenizer_class: name = "LlamaTokenizer", ...config }: Fields): void {
  if (!PLAIN_CLASS.test(String(name))) throw new Error(`its class ${describeValue(name)} is not supported. ${CONVERT}`);
  for (const key of ["legacy", "add_prefix_space"]) {
    if (config[key] === false) throw new Error(`its config sets ${key} to false, which is not supported. ${CONVERT}`);
  }
}

async function readModel(path: string): Promise<{ file: ModelFile; processor: Processor }> {
  const bytes = await readFile(path);
  try {
    const file = protobuf.parse(SCHEMA).root.lookupType("Model").decode(bytes) as unknown as ModelFile;
    const { SentencePieceProcessor } = createRequire(import.meta.url)("@agnai/sentencepiece-js");
    const processor: Processor = new SentencePieceProcessor();
    await processor.load(path);
    // It reports a model that it could not load only by giving no tokens.
    if (file.normalizer && processor.encodeIds("a").length > 0) return { file, processor };
  } catch {
    // Either library's words are of offsets and wire types.
  }
  throw new Error("it is not a whole SentencePiece model. Download it again");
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
  const { file, processor } = await readModel(path);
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
  // The round trip mends lone surrogates, which the library would join to the next character.
  const encodePart = (part: string) => processor.encodeIds(Buffer.from(part).toString());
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
      decoders: [{ type: "Metaspace", add_prefix_space: file.normalizer?.addDummyPrefix }, { type: "ByteFallback" }],
    },
  };
}
