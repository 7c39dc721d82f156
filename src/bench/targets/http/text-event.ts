const NOT_PLAIN = /["\\\p{Cc}]/u;

/**
 * The JSON around the text of an event that held nothing else. Most events of a stream differ only in that text, and
 * comparing with the last costs a small part of what parsing does.
 */
export class TextEvent {
  readonly #before: string;
  readonly #after: string;

  /** Undefined unless there is just one place where `text` can have come from. */
  static around(text: string, data: string): TextEvent | undefined {
    const quoted = `"${text}"`;
    const at = data.indexOf(quoted);
    if (text === "" || at < 0 || data.includes(quoted, at + 1) || data.includes("\\")) return undefined;
    return new TextEvent(data.slice(0, at + 1), data.slice(at + quoted.length - 1));
  }

  private constructor(before: string, after: string) {
    this.#before = before;
    this.#after = after;
  }

  /** Undefined where `data` must be parsed. */
  extractText(data: string): string | undefined {
    const [start, end] = [this.#before.length, data.length - this.#after.length];
    if (end <= start || data.slice(0, start) !== this.#before || data.slice(end) !== this.#after) return undefined;
    const text = data.slice(start, end);
    return NOT_PLAIN.test(text) ? undefined : text;
  }
}
