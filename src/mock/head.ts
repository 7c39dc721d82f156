import { ApiError } from "./request.ts";

export interface RequestHead {
  method: string;
  path: string;
  /** Names are in lower case. */
  headers: Record<string, string>;
}

const MAX_HEAD_BYTES = 64 * 2 ** 10;
const MAX_BODY_BYTES = 64 * 2 ** 20;
const NOT_HTTP = "The mock speaks plain HTTP/1.1 only, with CRLF line ends.";

const [LF, CR] = [10, 13];
/** TLS, or lines that end in a bare line feed. */
const NEVER_A_HEAD = /^[^\r -~]|(?<!\r)\n/;
const REQUEST_LINE = /^([!-~]+) ([!-~]+) HTTP\/1\.1$/;
const HEADER = /^([\w!#$%&'*+.^`|~-]+):([\t -~\x80-\xff]*)$/;

function parseHeaders(lines: string[]): RequestHead["headers"] {
  const headers: RequestHead["headers"] = Object.create(null);
  for (const line of lines) {
    const [, name = "", value] = HEADER.exec(line) ?? [];
    if (value === undefined) throw new ApiError(400, `${JSON.stringify(line)} is not a header.`);
    const key = name.toLowerCase();
    headers[key] = key in headers ? `${headers[key]}, ${value.trim()}` : value.trim();
  }
  return headers;
}

/** The request that `bytes` start with, and where its body lies. Undefined until the whole head has come. */
export function parseHead(bytes: Buffer): { head: RequestHead; start: number; end: number } | undefined {
  let from = 0;
  while (bytes[from] === CR && bytes[from + 1] === LF) from += 2;
  const to = bytes.indexOf("\r\n\r\n", from);
  if (to < 0) {
    if (bytes.length > MAX_HEAD_BYTES || NEVER_A_HEAD.test(bytes.toString("latin1"))) throw new ApiError(400, NOT_HTTP);
    return undefined;
  }
  const [first = "", ...lines] = bytes.toString("latin1", from, to).split("\r\n");
  const [, method, path] = REQUEST_LINE.exec(first) ?? [];
  if (!method || !path) throw new ApiError(505, NOT_HTTP);
  const headers = parseHeaders(lines);
  const length = headers["content-length"] ?? "0";
  if ("transfer-encoding" in headers || !/^\d+$/.test(length))
    throw new ApiError(411, "The mock needs one Content-Length.");
  if (Number(length) > MAX_BODY_BYTES) throw new ApiError(413, `The mock reads at most ${MAX_BODY_BYTES} bytes.`);
  return { head: { method, path, headers }, start: to + 4, end: to + 4 + Number(length) };
}
