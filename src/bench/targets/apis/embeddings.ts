// OpenAI's embeddings API.
import { type Fields, objectsIn } from "../../../json.ts";
import type { Inputs } from "../../datasets/conversation.ts";
import type { BodyFilter, ResponseListener } from "../protocol.ts";
import type { ApiCodec } from "./codec.ts";

/** The start of a vector that is not empty: a list of numbers, or base64. */
const VECTOR_START = /(?<=[{,]\s*"embedding"\s*:\s*)(?:\[(?=\s*[-\d])|"(?=[^"]))/g;
/** Enough to hold the start of a vector that the end of a read has cut. */
const HELD_CHARACTERS = 128;

/**
 * Replaces the content of each vector with a 0 as the body arrives. Parsing megabytes of numbers would keep the thread
 * from its other sockets for tens of milliseconds.
 */
export function skipVectors(): BodyFilter {
  let held = "";
  let closer: string | undefined;
  return (more, isLast) => {
    let text = held + more;
    let kept = "";
    held = "";
    for (;;) {
      if (closer) {
        const end = text.indexOf(closer);
        if (end < 0) return kept;
        text = text.slice(end);
      }
      const start = text.search(VECTOR_START);
      if (start < 0) break;
      closer = text[start] === "[" ? "]" : '"';
      kept += `${text.slice(0, start + 1)}0`;
      text = text.slice(start + 1);
    }
    closer = undefined;
    held = isLast ? "" : text.slice(-HELD_CHARACTERS);
    return kept + text.slice(0, text.length - held.length);
  };
}

function read(json: unknown, listener: ResponseListener): void {
  const { id, data, usage } = json as Fields;
  if (!Array.isArray(data)) throw new Error("No list of embeddings");
  listener.identify(id);
  listener.usage({ input: Object(usage).prompt_tokens ?? Object(usage).total_tokens });
  listener.results(objectsIn(data).filter(({ embedding }) => Object(embedding).length > 0).length);
}

export const EMBEDDINGS: ApiCodec = {
  promptFields: (prompt) => ({ input: (prompt as Inputs).inputs }),
  expected: ({ input }) => ({ results: Object(input).length }),
  read,
  createFilter: skipVectors,
};
