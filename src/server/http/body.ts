import type { IncomingHttpHeaders } from "node:http";
import { promisify } from "node:util";
import { unzip } from "node:zlib";
import { messageOf } from "../../errors.ts";
import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";

const utf8 = new TextDecoder("utf-8", { fatal: true });

export const bodyTooLarge = () =>
  new ApiError("too-large", `The body is above the limit of ${LIMITS.bodyBytes / 2 ** 20} MiB.`);

/** Decompresses a body according to its Content-Encoding. */
export async function decompress(headers: IncomingHttpHeaders, sent: Buffer): Promise<Buffer> {
  if (!["gzip", "deflate"].includes(headers["content-encoding"]?.toLowerCase() ?? "")) return sent;
  try {
    return await promisify(unzip)(sent, { maxOutputLength: LIMITS.bodyBytes });
  } catch (error) {
    if (error instanceof RangeError) throw bodyTooLarge();
    throw new ApiError("invalid", `The body does not fit its Content-Encoding: ${messageOf(error)}.`);
  }
}

function decodeUtf8(bytes: Buffer): string {
  try {
    return utf8.decode(bytes);
  } catch {
    throw new ApiError(
      "invalid",
      "The body is not UTF-8. Send it in that encoding, plain or under Content-Encoding: gzip.",
    );
  }
}

function checkStructure(text: string): void {
  const mark = /[{[:]/g;
  for (let marks = 1; mark.test(text); marks++) {
    if (marks <= LIMITS.bodyStructure) continue;
    throw new ApiError(
      "too-large",
      `The body has more than ${LIMITS.bodyStructure} of the characters {, [ and :, which is the limit. Split the request.`,
    );
  }
}

function parseJson(text: string): unknown {
  try {
    return text === "" ? undefined : JSON.parse(text);
  } catch (error) {
    throw new ApiError("invalid", `The body is not JSON: ${messageOf(error)}.`);
  }
}

function nestsDeeper(value: unknown, levels: number): boolean {
  if (typeof value !== "object" || value === null) return false;
  const parts = Array.isArray(value) ? value : Object.values(value);
  return levels === 0 || parts.some((part) => nestsDeeper(part, levels - 1));
}

export function parseJsonBody(bytes: Buffer): unknown {
  const text = decodeUtf8(bytes);
  if (text.length > LIMITS.bodyStructure) checkStructure(text);
  const body = parseJson(text);
  if (!nestsDeeper(body, LIMITS.bodyDepth)) return body;
  throw new ApiError(
    "invalid",
    `The body's arrays and objects nest more than ${LIMITS.bodyDepth} deep, which is the limit.`,
  );
}
