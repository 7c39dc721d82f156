import { isUtf8 } from "node:buffer";
import { InputError } from "../errors.ts";

/**
 * protobufjs repairs a `string` that is not UTF-8, in silence. So our .proto files declare a client's text as `bytes`,
 * which is the same on the wire, and this reads it.
 */
export function decodeText(name: string, bytes: Buffer): string {
  if (isUtf8(bytes)) return bytes.toString();
  throw new InputError(`${name} has text that is not UTF-8. Send it in that encoding.`);
}
