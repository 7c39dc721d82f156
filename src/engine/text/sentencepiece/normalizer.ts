import { checkpoint } from "../job-queue.ts";
import { characterEnd, type PrefixIndex } from "../prefix-index.ts";
import { damagedModelError, type ModelFile } from "./model-file.ts";

/** SentencePiece's visible stand-in for a space. */
export const SPACE_MARK = "▁";

/** The text up to offset `end` becomes `output`. */
interface Rewrite {
  end: number;
  output: string;
}

/**
 * A model's normalization rules. The blob is a 32-bit length, a Darts double-array trie of that many bytes, and then
 * NUL-terminated replacements. The trie maps UTF-8 sequences to the offsets of their replacements.
 */
class CharsMap {
  readonly #units: Uint32Array;
  readonly #replacements: Buffer;
  readonly #utf8 = Buffer.alloc(4);

  constructor(blob: Buffer) {
    const trieEnd = 4 + (blob.length > 4 ? blob.readUInt32LE() : 0);
    if (trieEnd >= blob.length || trieEnd % 4 !== 0) throw damagedModelError();
    this.#units = new Uint32Array(Uint8Array.from(blob.subarray(4, trieEnd)).buffer);
    this.#replacements = blob.subarray(trieEnd);
  }

  /** Applies the longest rule that matches at `start`, if any does. */
  match(text: string, start: number): Rewrite | undefined {
    let longest: { end: number; offset: number } | undefined;
    let node = 0;
    for (let at = start; at < text.length && node >= 0; ) {
      const end = characterEnd(text, at);
      const byteCount = this.#utf8.write(text.slice(at, end));
      for (let byte = 0; byte < byteCount && node >= 0; byte++) node = this.#child(node, this.#utf8[byte] as number);
      // Bit 8 says that a key ends at this node. Its value is in the child for label 0.
      if (this.#unit(node) & 0x100) longest = { end, offset: this.#unit(this.#childBase(node)) & 0x7fffffff };
      at = end;
    }
    if (!longest) return undefined;
    const { end, offset } = longest;
    return { end, output: this.#replacements.toString("utf8", offset, this.#replacements.indexOf(0, offset)) };
  }

  #unit(node: number): number {
    return this.#units[node] ?? 0;
  }

  /** Bits 10 to 31 are the distance to the node's children, which bit 9 scales by 256. */
  #childBase(node: number): number {
    const unit = this.#unit(node);
    return node ^ ((unit >>> 10) << (unit & 0x200 ? 8 : 0));
  }

  /** Returns -1 if there is none. A unit's low byte is its label, and bit 31 marks a value, which has no label. */
  #child(node: number, label: number): number {
    const child = this.#childBase(node) ^ label;
    return (this.#unit(child) & 0x800000ff) === label ? child : -1;
  }
}

/** Returns the function that prepares a text for segmentation. User-defined symbols are exempt from the rules. */
export function createNormalizer(file: ModelFile, userDefined: PrefixIndex): (text: string) => string {
  const { charsMap, addDummyPrefix, removeExtraWhitespace, escapeWhitespace } = file.normalizer;
  const rules = charsMap.length > 0 ? new CharsMap(Buffer.from(charsMap)) : undefined;
  const space = escapeWhitespace ? SPACE_MARK : " ";
  const dummy = addDummyPrefix ? space : "";
  const [prefix, suffix] = file.trainer.whitespaceAsSuffix ? ["", dummy] : [dummy, ""];

  function rewriteAt(text: string, start: number): Rewrite {
    const symbolEnd = userDefined.findLongest(text, start)?.end;
    const rewrite = symbolEnd === undefined ? rules?.match(text, start) : undefined;
    const end = symbolEnd ?? characterEnd(text, start);
    return rewrite ?? { end, output: text.slice(start, end) };
  }

  return (text) => {
    if (!rules && !removeExtraWhitespace) return text && prefix + text.replaceAll(" ", space) + suffix;

    const outputs = [prefix];
    let isBlank = true;
    // Starting as if after a space drops the text's leading spaces.
    let dropsSpaces = removeExtraWhitespace;
    for (let start = 0; start < text.length; ) {
      checkpoint();
      const { end, output } = rewriteAt(text, start);
      isBlank &&= removeExtraWhitespace && output === " ";
      const kept = dropsSpaces ? output.replace(/^ +/, "") : output;
      if (kept !== "") dropsSpaces = removeExtraWhitespace && kept.endsWith(" ");
      outputs.push(kept);
      start = end;
    }
    if (isBlank) return "";

    const normalized = outputs.join("").replaceAll(" ", space);
    let end = normalized.length;
    while (removeExtraWhitespace && normalized[end - 1] === space) end--;
    return normalized.slice(0, end) + suffix;
  };
}
