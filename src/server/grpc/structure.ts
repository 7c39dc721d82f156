import protobuf from "protobufjs/minimal.js";
import { LIMITS } from "../limits.ts";
import { Refusal } from "../refusal.ts";

/** Each tensor or setting takes 2 bytes at least, so this lets through as many parts as a JSON body may have. */
const MOST_BYTES = 2 * LIMITS.bodyStructure;

/**
 * Decoding millions of parts would pause every stream, so a message may be long only in its `bulkField`, whose entries
 * are plain bytes.
 */
export function tooIntricate(message: Buffer, bulkField: number): Refusal | undefined {
  if (message.length <= MOST_BYTES) return undefined;
  const reader = protobuf.Reader.create(message);
  let bytes = 0;
  while (reader.pos < reader.len && bytes <= MOST_BYTES) {
    const start = reader.pos;
    const tag = reader.uint32();
    reader.skipType(tag & 7);
    bytes += tag >>> 3 === bulkField ? 2 : reader.pos - start;
  }
  if (bytes <= MOST_BYTES) return undefined;
  return new Refusal(
    "too-large",
    `Apart from MII's prompts and Triton's raw contents, a message may have ${MOST_BYTES} bytes. Split the request.`,
  );
}
