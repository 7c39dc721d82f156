import { createReadStream } from "node:fs";
import { type ParseErrorCode, printParseErrorCode, visit } from "jsonc-parser";
import { InputError } from "../../errors.ts";
import type { LocalFile } from "./source.ts";

export interface JsonFault {
  /** Counted from the start of the text that was checked. */
  byte: number;
  problem: string;
}

/** The first syntax error in `text`. `JSON.parse` is far faster, but gives no place for most errors. */
export function firstFault(text: string): (JsonFault & { isAtEnd: boolean }) | undefined {
  let fault: ReturnType<typeof firstFault>;
  const onError = (code: ParseErrorCode, offset: number, length: number) => {
    const word = text.slice(offset, offset + length);
    const fix = /^(NaN|-?Infinity|None)$/.test(word) ? `; write null for ${word}` : "";
    const problem = printParseErrorCode(code).replace(/(?<=.)[A-Z]/g, " $&");
    fault ??= {
      isAtEnd: offset + length >= text.trimEnd().length,
      byte: Buffer.byteLength(text.slice(0, offset)),
      problem: problem.toLowerCase() + fix,
    };
  };
  try {
    visit(text, { onError }, { disallowComments: true });
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
    fault ??= { isAtEnd: false, byte: 0, problem: "its brackets are nested too deeply" };
  }
  return fault;
}

/** Lines are counted only once a file has proved faulty, so that sound files don't pay for it. */
async function placeOf(path: string, byte: number): Promise<string> {
  let line = 1;
  let column = 1;
  const chunks: AsyncIterable<Buffer> | Buffer[] = byte > 0 ? createReadStream(path, { end: byte - 1 }) : [];
  for await (const chunk of chunks) {
    let lineStart = 0;
    for (let at = chunk.indexOf("\n"); at >= 0; at = chunk.indexOf("\n", lineStart)) {
      line++;
      column = 1;
      lineStart = at + 1;
    }
    column += chunk.length - lineStart;
  }
  return `line ${line}, column ${column}`;
}

export async function malformed({ name, path }: LocalFile, record: number, fault: JsonFault): Promise<InputError> {
  const place = await placeOf(path, fault.byte);
  return new InputError(`${name} is malformed in record ${record}, at ${place}: ${fault.problem}.`);
}
