// A response can hold a million log-probabilities. Building it and then calling `JSON.stringify` would block every
// stream for seconds, so it is built and serialized piece by piece, as the socket takes it.
import { Readable } from "node:stream";
import { setImmediate as nextTurn } from "node:timers/promises";
import type { FastifyReply } from "fastify";

/** The characters that are serialized before other clients get a turn. They take a few milliseconds. */
export const CHARACTERS_PER_TURN = 2 ** 17;
const ITEMS_PER_PIECE = 128;

/** An array of small items, which are converted only as they are serialized: once each, in order. */
export class LazyArray<Item> {
  readonly #items: ArrayLike<Item>;
  readonly #convert: (item: Item) => unknown;

  constructor(items: ArrayLike<Item>, convert: (item: Item) => unknown = (item) => item) {
    this.#items = items;
    this.#convert = convert;
  }

  *pieces(): Generator<string> {
    const { length } = this.#items;
    yield "[";
    for (let start = 0; start < length; start += ITEMS_PER_PIECE) {
      const batch = [];
      const end = Math.min(length, start + ITEMS_PER_PIECE);
      for (let index = start; index < end; index++) batch.push(this.#convert(this.#items[index] as Item));
      yield (start > 0 ? "," : "") + JSON.stringify(batch).slice(1, -1);
    }
    yield "]";
  }
}

/** Serializes plain data as `JSON.stringify` does. A function stands for its result, and is called when it is reached. */
export function* jsonPieces(value: unknown): Generator<string> {
  if (typeof value === "function") {
    yield* jsonPieces(value());
  } else if (value instanceof LazyArray) {
    yield* value.pieces();
  } else if (Array.isArray(value)) {
    if (typeof value[0] === "number") return yield* new LazyArray(value).pieces();
    yield "[";
    for (const [index, item] of value.entries()) {
      if (index > 0) yield ",";
      yield* jsonPieces(item);
    }
    yield "]";
  } else if (typeof value === "object" && value !== null) {
    let separator = "";
    yield "{";
    for (const [key, field] of Object.entries(value)) {
      if (field === undefined) continue;
      yield `${separator}${JSON.stringify(key)}:`;
      yield* jsonPieces(field);
      separator = ",";
    }
    yield "}";
  } else {
    yield JSON.stringify(value ?? null);
  }
}

/** Joins pieces into texts of about `CHARACTERS_PER_TURN`. Only the last one is shorter. */
export function* joinPieces(pieces: Iterable<string>): Generator<string, undefined> {
  let text = "";
  for (const piece of pieces) {
    text += piece;
    if (text.length < CHARACTERS_PER_TURN) continue;
    yield text;
    text = "";
  }
  if (text !== "") yield text;
}

/** Gives the payload for a route to return: a string if the JSON is short, and else a stream. */
export function jsonPayload(reply: FastifyReply, value: unknown): string | Readable {
  const texts = joinPieces(jsonPieces(value));
  const first = texts.next().value ?? "";
  reply.type("application/json; charset=utf-8");
  if (first.length < CHARACTERS_PER_TURN) return first;
  async function* oneTextPerTurn() {
    yield first;
    for (const text of texts) {
      await nextTurn();
      yield text;
    }
  }
  return Readable.from(oneTextPerTurn(), { objectMode: false });
}
