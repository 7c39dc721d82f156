import type { Engine } from "../../engine/engine.ts";
import { prepareEngine } from "../../engine/loader.ts";
import { exitWithoutWaiting } from "../../engine/native/exit.ts";
import { InputError } from "../../errors.ts";
import { checkPort, hostWarnings, isLoopback } from "../../server/host-checks.ts";
import { jsonLines } from "../../server/log.ts";
import { readSamplingDefaults, type SamplingDefaults } from "../../server/sampling-defaults.ts";
import { startServer } from "../../server/server.ts";
import { EXIT } from "../exit.ts";
import { type EngineFlags, toPipelineOptions } from "../flags/engine.ts";
import { interruptible, nextInterrupt } from "../interrupt.ts";
import { log, logs } from "../log.ts";
import { withProgress } from "../progress-display.ts";

export interface ServeFlags extends EngineFlags {
  host: string;
  port: number;
  grpcPort?: number;
  modelName?: string;
  apiKeys?: string[];
  allowOrigins?: string[];
  allowedMediaDomains?: string[];
  maxQueue: number;
  generationConfig: "auto" | "none" | "vllm";
  logPrompts?: boolean;
}

const EXIT_TIMEOUT_MS = 2000;

async function serve(
  engine: Engine,
  modelName: string,
  samplingDefaults: SamplingDefaults,
  flags: ServeFlags,
): Promise<number> {
  for (const warning of hostWarnings(engine.info.maxBatchSize + flags.maxQueue)) log.warn(warning);
  // If this fails, so does a request with a format, which is then told why.
  engine.warmUpGrammars().catch(() => {});
  const server = await startServer(engine, {
    ...flags,
    modelName,
    samplingDefaults,
    apiKeys: flags.apiKeys ?? [],
    log: jsonLines(process.stderr, logs),
    logPrompts: flags.logPrompts ?? false,
  });
  interruptible().addEventListener("abort", server.drain);
  const second = nextInterrupt();
  second.addEventListener("abort", server.abort);
  process.stdout.write(`Serving ${modelName} at ${server.urls.join(" and ")}\n`);

  const failure = await server.stopped;
  const status = failure ? EXIT.failed : second.aborted ? EXIT.interrupted : EXIT.done;
  // Force the exit, because a stuck thread or an unread log would keep the process alive.
  setTimeout(() => exitWithoutWaiting(status), EXIT_TIMEOUT_MS).unref();
  if (failure) process.once("exit", () => exitWithoutWaiting(status));
  return status;
}

export async function runServe(model: string, flags: ServeFlags): Promise<number> {
  const { toolCallParser, reasoningParser } = flags;
  const options = { ...toPipelineOptions(flags), toolCallParser, reasoningParser };
  const { host, port, grpcPort } = flags;
  if (grpcPort && grpcPort === port)
    throw new InputError(`--port and --grpc-port are both ${port}. Give each its own.`);
  const address = await checkPort(host, port, "--port");
  if (grpcPort) await checkPort(host, grpcPort, "--grpc-port");
  if (!isLoopback(address) && !flags.apiKeys) {
    log.warn(`Anyone who can reach ${host} can use this server. Set --api-keys or LLMBENCH_API_KEYS to guard it.`);
  }
  return withProgress(async (display) => {
    const prepared = await prepareEngine(model, { ...options, onProgress: display.update });
    try {
      const config = flags.generationConfig === "auto" ? prepared.generationConfig : undefined;
      const samplingDefaults = readSamplingDefaults(config, prepared);
      const engine = await prepared.start();
      display.close();
      return await serve(engine, flags.modelName ?? model, samplingDefaults, flags);
    } finally {
      await prepared.close();
    }
  });
}
