import type { TextDelta } from "../protocol.ts";

const NOT_PLAIN = /[\\\p{Cc}]/u;
/** The Responses API numbers its events. */
const SEQUENCE_NUMBER = /(?<="sequence_number": ?)\d+/;

function skipDigits(data: string, from: number): number {
  let at = from;
  while (data.charCodeAt(at) >= 48 && data.charCodeAt(at) <= 57) at++;
  return at;
}

/** Where `pieces` end in `data`, with a number between them, or -1 if they are not at `from`. */
function matchPieces(data: string, from: number, pieces: string[]): number {
  let at = from;
  for (let nth = 0; nth < pieces.length; nth++) {
    const piece = pieces[nth] as string;
    if (nth > 0) at = skipDigits(data, at);
    if (data.slice(at, at + piece.length) !== piece) return -1;
    at += piece.length;
  }
  return at;
}

/**
 * The JSON around the text of an event that held nothing else. Most events of a stream differ only in that text, and
 * comparing with the last costs a small part of what parsing does.
 */
export class TextEvent {
  readonly isReasoning: boolean;
  readonly #before: string[];
  readonly #after: string[];

  /** Undefined unless there is just one place where `text` can have come from. */
  static around({ text, isReasoning }: TextDelta, data: string): TextEvent | undefined {
    const quoted = `"${text}"`;
    const at = data.indexOf(quoted);
    if (text === "" || at < 0 || data.includes(quoted, at + 1) || data.includes("\\")) return undefined;
    return new TextEvent(data.slice(0, at + 1), data.slice(at + quoted.length - 1), isReasoning);
  }

  private constructor(before: string, after: string, isReasoning: boolean) {
    this.#before = before.split(SEQUENCE_NUMBER);
    this.#after = after.split(SEQUENCE_NUMBER);
    this.isReasoning = isReasoning;
  }

  /** Undefined where `data` must be parsed. */
  extractText(data: string): string | undefined {
    const start = matchPieces(data, 0, this.#before);
    const end = start < 0 ? -1 : data.indexOf('"', start);
    if (end <= start || matchPieces(data, end, this.#after) !== data.length) return undefined;
    const text = data.slice(start, end);
    return NOT_PLAIN.test(text) ? undefined : text;
  }
}
