import { messageOf } from "../../errors.ts";
import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";
import { TimeSlice } from "../time-slice.ts";
import { JsonScanner } from "./json-scanner.ts";

/** The bytes that are checked and decoded at once. They take about a millisecond. */
const PIECE_BYTES = 2 ** 17;

export const bodyTooLarge = () =>
  new ApiError("too-large", `The body is above the limit of ${LIMITS.bodyBytes / 2 ** 20} MiB.`);

/** Checks the limits and decodes the bytes in pieces, so that a large body blocks no stream and is refused early. */
async function readText(bytes: Buffer, slice: TimeSlice): Promise<string> {
  const scanner = new JsonScanner(bytes);
  const utf8 = new TextDecoder("utf-8", { fatal: true });
  let text = "";
  for (let start = 0; start < bytes.length; start += PIECE_BYTES) {
    if (start > 0) await slice.yieldIfSpent();
    const end = Math.min(start + PIECE_BYTES, bytes.length);
    try {
      text += utf8.decode(bytes.subarray(start, end), { stream: end < bytes.length });
    } catch {
      throw new ApiError(
        "invalid",
        "The body is not UTF-8. Send it in that encoding, plain or under Content-Encoding: gzip.",
      );
    }
    scanner.scanTo(end);
  }
  return text;
}

function parseJson(text: string): unknown {
  try {
    return text === "" ? undefined : JSON.parse(text);
  } catch (error) {
    throw new ApiError("invalid", `The body is not JSON: ${messageOf(error)}.`);
  }
}

export async function parseJsonBody(bytes: Buffer): Promise<unknown> {
  const slice = new TimeSlice();
  const body = parseJson(await readText(bytes, slice));
  if (bytes.length > PIECE_BYTES) await slice.yieldIfSpent();
  return body;
}
