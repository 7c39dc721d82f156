// Inflates request bodies, and bounds the memory that they take together.
import type { ServerResponse } from "node:http";
import { type Readable, Transform } from "node:stream";
import { getHeapStatistics } from "node:v8";
import { createUnzip } from "node:zlib";
import { availableMemory } from "../../system-memory.ts";
import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { bodyTooLarge } from "./body.ts";
import { onResponseEnd } from "./protocol.ts";

/** This much of each body is not counted, since `--max-queue` bounds it. Ordinary requests are then never refused. */
const FREE_BYTES = 2 ** 16;

/** A body takes about five times its size while it is parsed. Two of the largest always fit. */
export function chooseBodyBudget(): number {
  return Math.max(Math.min(availableMemory() / 16, getHeapStatistics().heap_size_limit / 8), 2 * LIMITS.bodyBytes);
}

export class BodyBudget {
  readonly #limitBytes: number;
  #heldBytes = 0;

  constructor(limitBytes: number) {
    this.#limitBytes = limitBytes;
  }

  /** Gives the body of the request that `response` answers, inflated. It is counted until the response has ended. */
  read(response: ServerResponse): Readable {
    const { req: request } = response;
    const { headers } = request;
    const isCompressed = /^(gzip|deflate)$/i.test(headers["content-encoding"] ?? "");
    const sentBytes = Number(headers["content-length"] ?? 0);
    if (!isCompressed && !headers["transfer-encoding"] && sentBytes <= FREE_BYTES) return request;

    const counter = this.#createCounter(response);
    const unzip = isCompressed ? createUnzip() : undefined;
    unzip?.on("error", ({ message }) =>
      counter.destroy(new ApiError("invalid", `The body does not fit its Content-Encoding: ${message}.`)),
    );
    request.on("error", (error) => counter.destroy(error));
    // `pipeline` would destroy the socket, and the client would not see the error.
    counter.on("error", () => {
      request.unpipe().resume();
      unzip?.destroy();
    });
    (unzip ? request.pipe(unzip) : request).pipe(counter);
    // Fastify compares this with Content-Length.
    return Object.assign(counter, { receivedEncodedLength: sentBytes });
  }

  #createCounter(response: ServerResponse): Transform {
    let [size, held] = [0, 0];
    const hold = (bytes: number) => {
      this.#heldBytes += bytes - held;
      held = bytes;
    };
    const counter = new Transform({
      transform: (chunk: Buffer, _, done) => {
        size += chunk.length;
        hold(Math.max(size - FREE_BYTES, 0));
        if (size <= LIMITS.bodyBytes && this.#heldBytes <= this.#limitBytes) return done(null, chunk);
        hold(0);
        done(size > LIMITS.bodyBytes ? bodyTooLarge() : this.#overloaded());
      },
    });
    onResponseEnd(response, () => {
      counter.destroy();
      hold(0);
    });
    return counter;
  }

  #overloaded(): ApiError {
    const mebibytes = Math.round(this.#limitBytes / 2 ** 20);
    return new ApiError(
      "overloaded",
      `Open requests fill the ${mebibytes} MiB that large bodies may take. Try again later.`,
    );
  }
}
