import { type Dataset, DEFAULT_DATASET, onePrompt, openDataset } from "../../bench/datasets/dataset.ts";
import type { RunHooks } from "../../bench/load/hooks.ts";
import type { Activity } from "../../bench/load/messages.ts";
import { clientsOf, type LoadPlan, shareOf } from "../../bench/load/plan.ts";
import { runOnServer } from "../../bench/load/threads.ts";
import { watchMachine } from "../../bench/machine-use.ts";
import { checkOpenFiles } from "../../bench/open-files.ts";
import { MetricsSampler } from "../../bench/server-metrics.ts";
import { findAndCheck } from "../../bench/targets/check.ts";
import { probeOf } from "../../bench/targets/http/probe.ts";
import { serverClockAhead } from "../../bench/targets/http/server-clock.ts";
import type { Server } from "../../bench/targets/protocol.ts";
import type { Remote } from "../../bench/targets/remote.ts";
import { publicBody, publicUrl } from "../../bench/targets/secrets.ts";
import { grouped } from "../../bench/words.ts";
import type { PlannedWorkload } from "../../bench/workload/plan.ts";
import type { BenchTokenizer, WorkloadOptions } from "../../bench/workload/types.ts";
import { buildWorkload } from "../../bench/workload/workload.ts";
import { InputError } from "../../errors.ts";
import { type DatasetFlags, workloadOptionsOf } from "../flags/dataset.ts";
import { DEFAULT_CONCURRENCY, type LoadFlags } from "../flags/load.ts";
import type { PromptFlags, ServerFlags } from "../flags/server.ts";
import { checkUnstreamedSlo } from "../flags/slo.ts";
import { log } from "../log.ts";
import type { ProgressDisplay } from "../progress-display.ts";
import { endpointOf, generationOf, metricsUrlOf } from "./endpoint.ts";
import { defaultCountOf, threadsFor } from "./load-plan.ts";
import type { Ran, Stage, StageFlags, Subject } from "./subject.ts";

export type ServerSubjectFlags = ServerFlags & PromptFlags & DatasetFlags & Pick<LoadFlags, "maxTokens">;

export interface ServerSubject extends Subject {
  /** The server's Prometheus page, where it has one. */
  readMetrics(): Promise<string | undefined>;
}

interface Opened {
  flags: ServerSubjectFlags;
  remote: Remote;
  tokenizer: BenchTokenizer | undefined;
}

/** A server that is too busy to answer in this time has one sample fewer. */
const METRICS_WAIT_MS = 2000;
const LOOPBACK = /^(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])$/;

async function metricsOf({ flags, remote: { server, endpoint } }: Opened): Promise<string | undefined> {
  const url = metricsUrlOf(flags) ?? server.metricsUrl;
  if (url === undefined) return undefined;
  // The key is for the server's host alone.
  const headers = new URL(url).hostname === new URL(endpoint.url).hostname ? endpoint.headers : {};
  const { status, text } = await probeOf({ ...endpoint, headers }, METRICS_WAIT_MS)(url);
  return status === 200 ? text : undefined;
}

/** Only the names of headers are kept, since any may be a secret. */
function settingsOf({ flags, remote: { server, endpoint, generation } }: Opened, workers: number) {
  return {
    command: "stress",
    url: publicUrl(server.url),
    protocol: server.protocol,
    software: server.software ?? null,
    tokenizer: flags.tokenizer ?? null,
    cacheBust: flags.cacheBust,
    workers,
    ...generation,
    extraBody: publicBody(generation.extraBody),
    headerNames: Object.keys(endpoint.headers),
    keepAlive: endpoint.keepAlive,
    timeoutS: flags.timeout,
  };
}

async function stageOf(opened: Opened, workload: PlannedWorkload, plan: LoadPlan, load: StageFlags): Promise<Stage> {
  const { flags, remote, tokenizer } = opened;
  const { server } = remote;
  if (!remote.generation.stream) checkUnstreamedSlo(load.slo);
  const threads = threadsFor(load, plan, workload);
  const mostConnections = checkOpenFiles(shareOf(clientsOf(plan, workload), plan.shard), threads);
  const serverClockAheadMs = plan.shard && (await serverClockAhead(remote));
  let activity: Activity = { inFlight: 0, chunks: 0 };
  let sampler: MetricsSampler | undefined;

  async function run(hooks: RunHooks): Promise<Ran> {
    let machineUse: ReturnType<typeof watchMachine> | undefined;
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
        sampler = await MetricsSampler.start(() => metricsOf(opened));
        if (!sampler && flags.metricsUrl) log.warn("--metrics-url gave no metrics that llmbench knows.");
      },
      onStart() {
        if (LOOPBACK.test(new URL(server.url).hostname)) machineUse = watchMachine();
      },
      onActivity(latest) {
        activity = latest;
      },
    });
    return { identity, circumstances: { sharedMachine: machineUse?.(), serverMetrics: await sampler?.stop() } };
  }
  const { url, software, protocol, model } = server;
  return {
    model,
    server: { protocol, software },
    heading: [
      ["Server", `${publicUrl(url)} (${[software, protocol].filter(Boolean).join(", ")})`],
      ["Model", model || "not named"],
    ],
    settings: settingsOf(opened, threads),
    run,
    async activity(seconds) {
      const queued = sampler?.latest.waiting ? ` (${grouped(sampler.latest.waiting)} queued)` : "";
      return `${grouped(activity.inFlight)} open${queued}, ${grouped(activity.chunks / seconds)} chunks/s`;
    },
  };
}

function datasetOf(flags: ServerSubjectFlags, display: ProgressDisplay): Dataset | Promise<Dataset> {
  if (flags.prompt === undefined) return openDataset(flags.dataset ?? DEFAULT_DATASET, display.update, flags);
  if (flags.column !== undefined) throw new InputError("--column needs a file. Drop it, or --prompt.");
  return onePrompt(flags.prompt);
}

/** Finds the protocol and the model, and checks one request. */
export async function openServer(flags: ServerSubjectFlags, display: ProgressDisplay): Promise<ServerSubject> {
  const search = { endpoint: endpointOf(flags), generation: generationOf(flags), protocol: flags.protocol };
  metricsUrlOf(flags);
  const dataset = await datasetOf(flags, display);
  const tokenizer =
    flags.tokenizer === undefined
      ? undefined
      : await (await import("./tokenizer.ts")).tokenizerOf(flags.tokenizer, display.update);
  const close = async () => tokenizer?.close();
  const optionsFor = (server: Server): WorkloadOptions => ({
    ...workloadOptionsOf(flags),
    form: server.takesMessages ? "messages" : "text",
    remote: true,
    tokenizer,
    sessionLen: server.contextTokens,
  });
  try {
    const checked = display.begin("Checking the server");
    const prefersText = flags.dataset !== undefined && dataset.kind !== "file";
    const { remote, notices } = await findAndCheck({ ...search, prefersText }, 1000 * flags.timeout, (server) =>
      // Its prompt is new to the server and to the run, whatever the run's own will be.
      buildWorkload(dataset, { ...optionsFor(server), count: 1, maxTokens: flags.maxTokens, cacheBust: true }),
    );
    checked();
    for (const notice of notices) log.warn(notice);
    const opened = { flags, remote, tokenizer };
    return {
      dataset,
      defaultConcurrency: DEFAULT_CONCURRENCY,
      workloadOptions: (load) => ({ ...optionsFor(remote.server), defaultCount: defaultCountOf(load) }),
      stage: (workload, plan, load) => stageOf(opened, workload, plan, load),
      readMetrics: () => metricsOf(opened),
      close,
    };
  } catch (error) {
    await close();
    throw error;
  }
}
