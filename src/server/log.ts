import type { Writable } from "node:stream";
import type { Result } from "../engine/types.ts";
import type { ApiError } from "./api-error.ts";
import type { Caller, GenerationRequest } from "./request.ts";

type Level = "info" | "warning" | "error";
export type Log = (level: Level, event: string, fields?: object) => void;

const MAX_BUFFERED_BYTES = 4 * 2 ** 20;

const MAX_DATA_URL = 64;

/** A logged prompt's images would add megabytes to its line. */
function shortenDataUrl(key: string, value: unknown): unknown {
  const isImage = typeof value === "string" && /url|image|path/.test(key) && /^data:/i.test(value);
  return isImage && value.length > MAX_DATA_URL ? `${value.slice(0, MAX_DATA_URL)}…` : value;
}

/** Logs one JSON object per line. If the reader falls far behind, lines are dropped and counted, to bound memory. */
export function jsonLines(out: Writable, wanted: (level: Level) => boolean): Log {
  let dropped = 0;
  return (level, event, fields) => {
    if (!wanted(level)) return;
    if (out.writableLength > MAX_BUFFERED_BYTES) {
      dropped++;
      return;
    }
    const line = { time: new Date().toISOString(), level, event, ...fields, linesDropped: dropped || undefined };
    out.write(`${JSON.stringify(line, shortenDataUrl)}\n`);
    dropped = 0;
  };
}

/** What is logged for a finished request. */
export interface RequestSummary {
  caller: Pick<Caller, "protocol" | "id">;
  apiError?: ApiError | undefined;
  request?: GenerationRequest;
  results?: readonly Result[];
  ttftMs?: number | undefined;
  totalMs?: number;
}

const rounded = (ms: number | undefined) => ms && Math.round(ms * 10) / 10;

export function logRequest(log: Log, withPrompts: boolean, summary: RequestSummary): void {
  const { caller, apiError, request, results = [], ttftMs, totalMs } = summary;
  const sum = (field: "promptTokens" | "cachedTokens" | "outputTokens") =>
    results.reduce((total, result) => total + result[field], 0);
  const level = apiError?.kind === "failed" ? "error" : apiError && apiError.kind !== "cancelled" ? "warning" : "info";
  log(level, "request", {
    id: caller.id,
    protocol: caller.protocol,
    outcome: apiError?.kind ?? "completed",
    field: apiError?.field,
    // A validation error may quote the prompt, so it is logged only when prompts are.
    error: withPrompts || apiError?.kind !== "invalid" ? apiError?.message : undefined,
    ...(results.length > 0 && {
      finishReasons: [...new Set(results.map((result) => result.finishReason))],
      promptTokens: sum("promptTokens"),
      cachedTokens: sum("cachedTokens"),
      outputTokens: sum("outputTokens"),
    }),
    ttftMs: rounded(ttftMs),
    totalMs: rounded(totalMs),
    prompts: withPrompts ? request?.prompts : undefined,
  });
}
