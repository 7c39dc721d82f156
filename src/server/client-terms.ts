import { InputError } from "../errors.ts";
import { Refusal, refusalOf } from "./refusal.ts";
import type { FieldNames } from "./request.ts";

/** The one-word fields count only at the start, since they are ordinary words too. */
const ENGINE_FIELD =
  /^(?:n|stop|seed|temperature|logprobs|text)\b|\b(?:m(?:ax|in)Tokens|top[KP]|minP|[a-z]+Penalty|logitBias|stopTokenIds|ignoreEos|tokenIds|b(?:ad|ias)Words|(?:end|pad)Id|beamWidth|promptEmbeddingTable)\b/;
const ENGINE_OPTION = /\w+ \((--[\w-]+)\)/;
/** The client's own text, as `describeValue` quotes it. */
const QUOTED = /(?<!\w)(?:'(?:\\.|[^'\\])*'|"[^"]*"|`[^`]*`)/;
const RESTATED = new RegExp(`(${QUOTED.source})|${ENGINE_OPTION.source}|${ENGINE_FIELD.source}`, "g");

const snakeCase = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

/** Restates the engine's complaint in the words of the client's protocol. */
export function inClientTerms(error: unknown, names: FieldNames = {}): Refusal {
  if (!(error instanceof InputError)) return refusalOf(error);
  let first: string | undefined;
  const message = error.message.replace(RESTATED, (field, quoted?: string, flag?: string) => {
    if (quoted) return quoted;
    if (flag) return `the server's ${flag}`;
    const name = names[field as keyof FieldNames] ?? snakeCase(field);
    first ??= name;
    return name;
  });
  return new Refusal("invalid", message, first);
}
