// A benchmark of a server, over HTTP or gRPC.

import { createHash } from "node:crypto";
import { InputError } from "../../errors.ts";
import { findProxy, isLoopback } from "../../proxy.ts";
import { apiOf, PROTOCOL_OF, promptFormOf } from "../apis.ts";
import { apisNamedBy, type Dataset, DEFAULT_DATASET, onePrompt, openDataset } from "../datasets/dataset.ts";
import type { RunHooks } from "../load/driver.ts";
import type { Activity } from "../load/messages.ts";
import { countClients, countInShard } from "../load/plan.ts";
import { runOnServer } from "../load/threads.ts";
import { watchMachine } from "../machine-use.ts";
import { checkOpenFiles } from "../open-files.ts";
import { checkUnstreamedSlo } from "../report/slo.ts";
import { MetricsSampler } from "../server-metrics.ts";
import { dropsIgnoreEos, listAddedFields } from "../targets/apis/body.ts";
import { findAndCheck } from "../targets/check.ts";
import { listGreedyFields } from "../targets/greedy.ts";
import { checkProxy, createProbe } from "../targets/http/probe.ts";
import { serverClockAhead } from "../targets/http/server-clock.ts";
import type { Server } from "../targets/protocol.ts";
import { type Remote, RemoteTarget } from "../targets/remote.ts";
import { checkWorkload, listApis } from "../targets/routing.ts";
import { publicBody, publicUrl, redactor } from "../targets/secrets.ts";
import { grouped, listSome, printable, type Row, withoutControls } from "../words.ts";
import type { BenchTokenizer, WorkloadOptions, WorkloadUses } from "../workload/types.ts";
import { buildWorkload } from "../workload/workload.ts";
import { parseEndpoint, parseGeneration, parseMetricsUrl } from "./endpoint.ts";
import { chooseRequestCount, chooseThreadCount } from "./load-plan.ts";
import type { Monitor } from "./monitor.ts";
import { DEFAULT_SERVER_CONCURRENCY, type ServerBenchmarkOptions } from "./options.ts";
import { type Benchmark, type PlannedRun, pickDatasetOptions, type TargetInfo, type TargetResult } from "./run.ts";
import { checkVerifyOptions, openReference } from "./verify/open-reference.ts";
import type { Reference } from "./verify/reference.ts";
import type { Verifiable } from "./verify/verifier.ts";

interface OpenServer {
  options: ServerBenchmarkOptions;
  remote: Remote;
  tokenizer: BenchTokenizer | undefined;
  monitor: Monitor;
}

/** A server that is too busy to give its metrics in this time just has one sample fewer. */
const METRICS_TIMEOUT_MS = 2000;
const LONGEST_VERSION = 60;
const MOST_MODELS_SHOWN = 3;

async function readMetrics({ options, remote: { server, endpoint } }: OpenServer): Promise<string | undefined> {
  const url = parseMetricsUrl(options) ?? server.metricsUrl;
  if (url === undefined) return undefined;
  // The headers may hold the API key, so only the server's own host gets them, and never with less encryption.
  const [page, own] = [new URL(url), new URL(endpoint.url)];
  const isTrusted = page.hostname === own.hostname && (page.protocol === "https:" || !own.protocol.endsWith("s:"));
  const headers = isTrusted ? endpoint.headers : {};
  const { status, text } = await createProbe({ ...endpoint, headers }, METRICS_TIMEOUT_MS)(url);
  return status === 200 ? text : undefined;
}

function describeModels({ server, endpoint }: Remote, { models }: WorkloadUses): string {
  if (endpoint.model !== undefined || models.length === 0) return withoutControls(server.model);
  return withoutControls(listSome(models, MOST_MODELS_SHOWN));
}

function describeServer(
  { options, remote }: OpenServer,
  uses: WorkloadUses,
  workers: number,
): Omit<TargetInfo, "describeActivity"> {
  const { server, endpoint, generation } = remote;
  const { protocol } = server;
  const model = describeModels(remote, uses);
  const software = server.software && withoutControls(server.software);
  const version = server.version && printable(server.version, LONGEST_VERSION);
  const url = publicUrl(server.url);
  const proxy = findProxy(new URL(server.url));
  const apis = listApis(server, uses.apis);
  const program = [software, version].filter(Boolean).join(" ");
  const spoken = apis.length > 1 ? apis.map((api) => PROTOCOL_OF[api]) : [protocol];
  return {
    model,
    server: { protocol, software },
    heading: [
      ["Server", `${url} (${[program, ...spoken].filter(Boolean).join(", ")})`],
      ...(proxy ? [["Proxy", `${proxy.name} (from ${proxy.variable}), which is inside every latency`] as Row] : []),
      ["Model", model || "not named"],
    ],
    settings: {
      command: "stress",
      url,
      proxy: proxy?.name ?? null,
      protocol,
      software: software ?? null,
      version: version ?? null,
      tokenizer: options.tokenizer ?? null,
      promptHash: options.prompt && createHash("sha256").update(options.prompt).digest("hex").slice(0, 8),
      column: options.column,
      cacheBust: options.cacheBust,
      workers,
      ...generation,
      extraBody: publicBody(generation.extraBody),
      addedFields: [...new Set(apis.flatMap((api) => listAddedFields(api, generation)))],
      // Any header's value may be a secret.
      headerNames: Object.keys(endpoint.headers),
      keepAlive: endpoint.keepAlive,
      timeoutS: options.timeout,
    },
  };
}

async function sendToServer(
  opened: OpenServer,
  { options, workload, plan }: PlannedRun,
  begin: (target: TargetInfo) => RunHooks,
): Promise<TargetResult> {
  const { remote, tokenizer, monitor } = opened;
  const workloadChanges = checkWorkload(workload.uses, remote.server, remote.endpoint);
  if (!remote.generation.stream) checkUnstreamedSlo(options.slo);
  const threads = chooseThreadCount(options, plan, workload);
  const mostConnections = checkOpenFiles(countInShard(countClients(plan, workload), plan.shard), threads);
  const serverClockAheadMs = plan.shard && (await serverClockAhead(remote));
  let activity: Activity = { inFlight: 0, chunks: 0 };
  let sampler: MetricsSampler | undefined;
  let readMachineUse: ReturnType<typeof watchMachine> | undefined;

  const hooks = begin({
    ...describeServer(opened, workload.uses, threads),
    async describeActivity(seconds) {
      const queued = sampler?.latest.waiting ? ` (${grouped(sampler.latest.waiting)} queued)` : "";
      return `${grouped(activity.inFlight)} open${queued}, ${grouped(activity.chunks / seconds)} chunks/s`;
    },
  });
  const identity = await runOnServer({
    ...hooks,
    workload,
    plan,
    remote,
    threads,
    mostConnections,
    tokenizer,
    serverClockAheadMs,
    async onWarmedUp(failures) {
      await hooks.onWarmedUp?.(failures);
      sampler = await MetricsSampler.start(() => readMetrics(opened));
      if (!sampler && opened.options.metricsUrl) monitor.warn("--metrics-url gave no metrics that llmbench knows.");
    },
    onStart() {
      if (isLoopback(new URL(remote.server.url))) readMachineUse = watchMachine();
    },
    onActivity(latest) {
      activity = latest;
    },
  }).catch(async (error) => {
    await sampler?.stop();
    throw error;
  });
  return {
    identity,
    conditions: { workloadChanges, sharedMachine: readMachineUse?.(), serverMetrics: await sampler?.stop() },
  };
}

function toVerifiable(remote: Remote, reference: Reference): Verifiable {
  const { server, endpoint, generation } = remote;
  const api = apiOf(server.protocol);
  return {
    reference,
    greedyFields: listGreedyFields(server),
    describeRequests: (workload) => ({
      routing: api && { api, isNamed: server.isNamed ?? true },
      extraBody: generation.extraBody,
      ignoreEos: generation.ignoreEos && !dropsIgnoreEos(remote),
      hasStops: generation.stop.length + generation.stopTokenIds.length > 0,
      model: api && endpoint.model === undefined && workload.uses.models.length > 1 ? server.model : undefined,
    }),
    openTarget: () => RemoteTarget.open(remote, { keepText: false, inputSource: "workload" }),
    redact: redactor(remote),
  };
}

export async function openPrompts(options: ServerBenchmarkOptions, { onProgress }: Monitor): Promise<Dataset> {
  if (options.prompt === undefined) return openDataset(options.dataset ?? DEFAULT_DATASET, onProgress, options);
  if (options.column !== undefined) throw new InputError("--column needs a file. Drop it, or --prompt.");
  return onePrompt(options.prompt);
}

/** Finds the server's protocol and model, and checks that it answers one request. */
export async function openServerBenchmark(options: ServerBenchmarkOptions, monitor: Monitor): Promise<Benchmark> {
  const search = { endpoint: parseEndpoint(options), generation: parseGeneration(options), protocol: options.protocol };
  parseMetricsUrl(options);
  checkVerifyOptions(options);
  const dataset = await openPrompts(options, monitor);
  const tokenizer =
    options.tokenizer === undefined
      ? undefined
      : await (await import("./tokenizer.ts")).fetchTokenizer(options.tokenizer, monitor);
  let reference: Reference | undefined;
  async function close(): Promise<void> {
    await Promise.all([tokenizer?.close(), reference?.close()]);
  }
  const optionsFor = (server: Server): WorkloadOptions => ({
    ...pickDatasetOptions(options),
    form: promptFormOf(apiOf(server.protocol)),
    api: apiOf(server.protocol),
    inputsPerRequest: options.inputsPerRequest,
    remote: true,
    tokenizer,
    sessionLen: server.contextTokens,
  });
  const endWait = monitor.beginWait("Checking the server");
  try {
    await checkProxy(search.endpoint);
    const datasetModels = dataset.kind === "file" ? [...dataset.summary.models] : [];
    const prefersText = options.dataset !== undefined && dataset.kind !== "file";
    const { remote, notices } = await findAndCheck(
      { ...search, prefersText, datasetApis: apisNamedBy(dataset), datasetModels },
      1000 * options.timeout,
      (server) =>
        // The check must not warm the server's prefix cache for the run, even under --no-cache-bust.
        buildWorkload(dataset, { ...optionsFor(server), count: 1, maxTokens: options.maxTokens, cacheBust: true }),
    );
    endWait();
    for (const notice of notices) monitor.warn(notice);
    reference = await openReference(options, monitor);
    const opened = { options, remote, tokenizer, monitor };
    return {
      dataset,
      defaultConcurrency: DEFAULT_SERVER_CONCURRENCY,
      workloadOptions: (load) => ({ ...optionsFor(remote.server), defaultCount: chooseRequestCount(load) }),
      send: (run, begin) => sendToServer(opened, run, begin),
      readMetrics: () => readMetrics(opened),
      verifiable: reference && toVerifiable(remote, reference),
      close,
    };
  } catch (error) {
    endWait();
    await close();
    throw error;
  }
}
