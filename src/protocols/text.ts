import { isUtf8 } from "node:buffer";
import { InputError } from "../errors.ts";

/**
 * Decodes a client's text. protobufjs silently repairs a `string` that is not UTF-8, so our .proto files declare such
 * text as `bytes`, which is the same on the wire.
 */
export function decodeText(name: string, bytes: Buffer): string {
  if (isUtf8(bytes)) return bytes.toString();
  throw new InputError(`${name} has text that is not UTF-8. Send it in that encoding.`);
}
