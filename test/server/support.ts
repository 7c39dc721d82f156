import { expect, vi } from "vitest";
import type { Engine } from "../../src/engine/engine.ts";
import type { PipelineOptions } from "../../src/index.ts";
import { DEFAULT_MAX_QUEUE } from "../../src/server/limits.ts";
import { type ServerOptions, startServer } from "../../src/server/server.ts";
import { tinyEngine } from "../engine/tiny-engine.ts";

export const MODEL_NAME = "tiny";
export const CHAT = "/v1/chat/completions";
export const COMPLETIONS = "/v1/completions";

export const user = (content: string) => [{ role: "user", content }];

/** A server in this process, on a free port, over any engine: `scriptedEngine` gives endless and failing requests. */
export async function startTestServer(engine: Engine, options: Partial<ServerOptions> = {}) {
  const logs: Record<string, unknown>[] = [];
  const server = await startServer(engine, {
    host: "127.0.0.1",
    port: 0,
    modelName: MODEL_NAME,
    apiKeys: [],
    maxQueue: DEFAULT_MAX_QUEUE,
    samplingDefaults: {},
    logPrompts: false,
    log: (level, event, fields) => logs.push({ level, event, ...fields }),
    ...options,
  });
  const url = server.urls[0] as string;
  return {
    ...server,
    url,
    engine,
    logs,
    post: (path: string, body: unknown, init: RequestInit = {}) =>
      fetch(url + path, { method: "POST", body: JSON.stringify(body), ...init }),
    /** Waits until the engine's counts are these. */
    reaches: (stats: object) => eventually(async () => expect(await engine.stats()).toMatchObject(stats)),
    async close() {
      server.abort();
      await server.stopped;
    },
  };
}

/** A server over the real engine and the smallest model. `pipe` gives the expected outputs. */
export async function tinyServer(options: Partial<ServerOptions> = {}, engineOptions: PipelineOptions = {}) {
  const tiny = await tinyEngine(engineOptions);
  const server = await startTestServer(tiny.engine, options);
  return { ...server, pipe: tiny.pipe, close: () => server.close().then(tiny.close) };
}

export type TinyServer = Awaited<ReturnType<typeof tinyServer>>;

export function eventually<T>(check: () => T | Promise<T>): Promise<T> {
  return vi.waitFor(check, { timeout: 60_000, interval: 10 });
}

/** The events of a whole stream, parsed but for `[DONE]`. Any other framing than one `data:` line an event fails. */
export async function readEvents(response: Response) {
  const text = await response.text();
  expect(response.headers.get("content-type"), text).toMatch(/^text\/event-stream/);
  expect(text.endsWith("\n\n")).toBe(true);
  return text
    .slice(0, -2)
    .split("\n\n")
    .map((event) => (event === "data: [DONE]" ? "[DONE]" : JSON.parse(/^data: ([^\r\n]+)$/.exec(event)?.[1] ?? "")));
}

/** Each sample of /metrics, by its name and the value of its reason, if it has one: `name{reason}`. */
export async function scrapeMetrics(url: string): Promise<Record<string, number>> {
  const samples = (await (await fetch(`${url}/metrics`)).text()).matchAll(/^([\w:]+)\{(.*)\} (\S+)$/gm);
  return Object.fromEntries(
    [...samples].map(([, name, labels, value]) => {
      const reason = /reason="(.*?)"/.exec(labels)?.[1];
      return [reason ? `${name}{${reason}}` : name, Number(value)];
    }),
  );
}
