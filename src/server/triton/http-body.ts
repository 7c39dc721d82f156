import { promisify } from "node:util";
import { unzip } from "node:zlib";
import type { FastifyRequest } from "fastify";
import { messageOf } from "../../errors.ts";
import { parseJsonBody } from "../http/json-body.ts";
import { LIMITS } from "../limits.ts";
import { Refusal } from "../refusal.ts";

/** Where a body has raw tensors, this header gives the length of the JSON before them. */
export const JSON_LENGTH = "Inference-Header-Content-Length";

export interface Body {
  json: unknown;
  /** What follows the JSON. */
  raw: Buffer;
}

export async function readBody({ body, headers }: FastifyRequest): Promise<Body> {
  const sent = (body as Buffer | undefined) ?? Buffer.alloc(0);
  const bytes = ["gzip", "deflate"].includes(headers["content-encoding"] ?? "") ? await inflated(sent) : sent;
  const length = Number(headers[JSON_LENGTH.toLowerCase()] ?? bytes.length);
  if (!Number.isInteger(length) || length < 0 || length > bytes.length) {
    throw new Refusal("invalid", `${JSON_LENGTH} must be a whole number within the body's ${bytes.length} bytes.`);
  }
  return { json: parseJsonBody(bytes.toString("utf8", 0, length)), raw: bytes.subarray(length) };
}

async function inflated(bytes: Buffer): Promise<Buffer> {
  try {
    return await promisify(unzip)(bytes, { maxOutputLength: LIMITS.bodyBytes });
  } catch (error) {
    if (error instanceof RangeError) {
      throw new Refusal("too-large", `Inflated, the body is above the limit of ${LIMITS.bodyBytes / 2 ** 20} MiB.`);
    }
    throw new Refusal("invalid", `The body does not fit its Content-Encoding: ${messageOf(error)}.`);
  }
}
