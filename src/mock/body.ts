const QUOTE = 34;
/** How the base64 of an image begins: in a data URL, and in Anthropic's `source`. */
const IMAGE_STARTS = [";base64,", '"data":"'];
/** Shorter bodies and images are read whole. */
const LEAST_SKIPPED_BYTES = 64 << 10;
/** So much of each end of an image is kept, which tells images apart for the prefix cache. */
const KEPT_BYTES = 1024;
export const MAX_READ_BYTES = 256 << 10;
const FILLER = Buffer.alloc(MAX_READ_BYTES, "A");

const startsImage = (aroundQuote: Buffer) => IMAGE_STARTS.some((mark) => aroundQuote.includes(mark));

/** Copies one connection's reads. Filler stands for what `decodeBody` will skip, so an upload takes little memory. */
export class ReadCopier {
  /** How much of an image has come, if the last read ended inside one. */
  #imageBytes: number | undefined;

  copy(read: Buffer, pieces: Buffer[]): void {
    const before = this.#imageBytes;
    let [from, to] = [0, 0];
    if (before !== undefined || read.length > 2 * KEPT_BYTES) {
      const last = read.lastIndexOf(QUOTE);
      if (last < 0) this.#imageBytes = before === undefined ? undefined : before + read.length;
      else
        this.#imageBytes = startsImage(read.subarray(Math.max(0, last - 16), last + 64))
          ? read.length - last
          : undefined;
      if (before !== undefined) to = last < 0 ? read.length : read.indexOf(QUOTE);
      else if (this.#imageBytes !== undefined) [from, to] = [last, read.length];
    }
    const skipped = to - from - 2 * KEPT_BYTES;
    if (skipped <= 0 || (before ?? 0) + to - from < LEAST_SKIPPED_BYTES) pieces.push(Buffer.from(read));
    else {
      const [start, end] = [read.subarray(0, from + KEPT_BYTES), read.subarray(to - KEPT_BYTES)];
      pieces.push(Buffer.from(start), FILLER.subarray(0, skipped), Buffer.from(end));
    }
  }
}

/** The bytes from `from` up to `to`, in pieces that are counted as one. */
export function slicePieces(pieces: Buffer[], from: number, to: number): Buffer[] {
  let start = 0;
  return pieces.flatMap((piece) => {
    const part = piece.subarray(Math.max(0, from - start), Math.max(0, to - start));
    start += piece.length;
    return part.length > 0 ? [part] : [];
  });
}

/**
 * A request's body as text, without the middle of each large image. Joining, decoding and parsing a megabyte for each
 * request would make the mock late.
 */
export function decodeBody(received: Buffer[], bodyStart: number, bodyEnd: number): string {
  const length = bodyEnd - bodyStart;
  if (length < LEAST_SKIPPED_BYTES && received.length === 1)
    return (received[0] as Buffer).toString("utf8", bodyStart, bodyEnd);
  const pieces = slicePieces(received, bodyStart, bodyEnd);
  const read = (from: number, to: number) => Buffer.concat(slicePieces(pieces, from, to));
  if (length < LEAST_SKIPPED_BYTES) return Buffer.concat(pieces).toString();
  const kept: Buffer[] = [];
  let [keptTo, lastQuote, start] = [0, 0, 0];
  for (const piece of pieces) {
    const first = piece.indexOf(QUOTE);
    if (first >= 0 && start + first - lastQuote >= LEAST_SKIPPED_BYTES) {
      const opening = read(Math.max(0, lastQuote - 16), lastQuote + 64);
      if (startsImage(opening)) {
        kept.push(read(keptTo, lastQuote + KEPT_BYTES));
        keptTo = start + first - KEPT_BYTES;
      }
    }
    if (first >= 0) lastQuote = start + piece.lastIndexOf(QUOTE);
    start += piece.length;
  }
  return Buffer.concat([...kept, read(keptTo, length)]).toString();
}
