import type { FastifyRequest } from "fastify";
import { inflated, parseJsonBody } from "../http/body.ts";
import { Refusal } from "../refusal.ts";

/** Where a body has raw tensors, this header gives the length of the JSON before them. */
export const JSON_LENGTH = "Inference-Header-Content-Length";

export interface Body {
  json: unknown;
  /** What follows the JSON. */
  raw: Buffer;
}

export async function readBody({ body, headers }: FastifyRequest): Promise<Body> {
  const bytes = await inflated(headers, (body as Buffer | undefined) ?? Buffer.alloc(0));
  const length = Number(headers[JSON_LENGTH.toLowerCase()] ?? bytes.length);
  if (!Number.isInteger(length) || length < 0 || length > bytes.length) {
    throw new Refusal("invalid", `${JSON_LENGTH} must be a whole number within the body's ${bytes.length} bytes.`);
  }
  return { json: parseJsonBody(bytes.subarray(0, length)), raw: bytes.subarray(length) };
}
