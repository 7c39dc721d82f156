import { type Dataset, DEFAULT_DATASET, openDataset } from "../../bench/datasets/dataset.ts";
import type { Activity } from "../../bench/load/messages.ts";
import { checkOpenFiles } from "../../bench/load/open-files.ts";
import { clientsOf, type LoadPlan } from "../../bench/load/plan.ts";
import { runOnServer } from "../../bench/load/threads.ts";
import type { RequestRecord } from "../../bench/record.ts";
import { environment } from "../../bench/report/environment.ts";
import { reportOf } from "../../bench/report/report.ts";
import type { Row } from "../../bench/report/text.ts";
import { findAndCheck } from "../../bench/targets/check.ts";
import type { Search } from "../../bench/targets/discover.ts";
import type { Server } from "../../bench/targets/protocol.ts";
import type { Remote } from "../../bench/targets/remote.ts";
import { publicBody, publicUrl } from "../../bench/targets/secrets.ts";
import { counted, grouped } from "../../bench/words.ts";
import type { PlannedWorkload } from "../../bench/workload/plan.ts";
import type { BenchTokenizer } from "../../bench/workload/types.ts";
import { buildWorkload } from "../../bench/workload/workload.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import { type ProgressDisplay, withProgress } from "../progress-display.ts";
import type { StressFlags } from "../stress.ts";
import { VERSION } from "../version.ts";
import { endpointOf, generationOf } from "./endpoint.ts";
import { LiveFigures } from "./live-figures.ts";
import { defaultCountOf, describeLoad, planOf, rateOf, threadsFor } from "./load-plan.ts";
import { RunOutputs, type RunResult } from "./outputs.ts";
import { tokenizerOf } from "./tokenizer.ts";

interface Run {
  flags: StressFlags;
  dataset: Dataset;
  tokenizer: BenchTokenizer | undefined;
  remote: Remote;
  workload: PlannedWorkload;
  plan: LoadPlan;
  threads: number;
}

type Inputs = Pick<Run, "flags" | "dataset" | "tokenizer">;

async function prepare(inputs: Inputs, search: Search, display: ProgressDisplay): Promise<Run> {
  const { flags, dataset, tokenizer } = inputs;
  let load: Pick<Run, "plan" | "threads"> | undefined;
  const workloadFor = async (server: Server) => {
    const workload = await buildWorkload(dataset, {
      form: server.takes.messages ? "messages" : "text",
      remote: true,
      tokenizer,
      vocabSize: 1000,
      sessionLen: server.contextTokens,
      count: flags.numPrompts ?? (flags.duration === undefined ? undefined : Number.POSITIVE_INFINITY),
      defaultCount: defaultCountOf(flags),
      seed: flags.seed,
      onProgress: display.update,
    });
    const plan = planOf(flags, workload.timed);
    load = { plan, threads: threadsFor(flags, plan, workload.count) };
    checkOpenFiles(clientsOf(plan, workload), load.threads);
    return workload;
  };
  const endCheck = display.begin("Checking the server");
  const { notices, ...checked } = await findAndCheck(search, 1000 * flags.timeout, workloadFor);
  endCheck();
  for (const notice of [...checked.workload.notices, ...notices]) log.warn(notice);
  return { ...inputs, ...checked, ...(load as Pick<Run, "plan" | "threads">) };
}

async function measure(run: Run, outputs: RunOutputs, display: ProgressDisplay): Promise<RunResult> {
  const { flags, dataset, remote, workload, plan } = run;
  const options = { maxErrorRate: flags.maxErrorRate };
  const about = { model: remote.server.model, dataset: dataset.name, concurrency: plan.concurrency };
  outputs.begin({ ...about, setup: setupRows(run), settings: settingsOf(run), options });
  const records: RequestRecord[] = [];
  const warmedUp = display.begin(plan.warmUp > 0 ? "Warming up" : "Starting");
  let activity: Activity = { inFlight: 0, chunks: 0 };
  let live: LiveFigures | undefined;
  const identity = await runOnServer({
    ...run,
    signal: interruptible(),
    onWarmedUp(failures) {
      warmedUp();
      if (failures > 0) log.warn(`${counted(failures, "warm-up request")} failed.`);
      live = new LiveFigures(
        display,
        { requests: workload.requestCount, durationMs: plan.durationMs },
        async (seconds) => `${grouped(activity.inFlight)} open, ${grouped(activity.chunks / seconds)} chunks/s`,
      );
    },
    onActivity(latest) {
      activity = latest;
    },
    onRecord(record) {
      records.push(record);
      outputs.record(record);
      live?.add(record);
    },
  }).finally(() => live?.finish());

  return {
    ...about,
    report: reportOf(records, options),
    setup: setupRows(run),
    target: [],
    options,
    context: {
      run: identity,
      peakMemoryBytes: process.resourceUsage().maxRSS * 1024,
      settings: settingsOf(run),
      environment: { llmbench: VERSION, ...environment() },
    },
  };
}

function setupRows({ dataset, remote: { server }, workload, plan }: Run): Row[] {
  const extent = [
    Number.isFinite(workload.requestCount) && counted(workload.requestCount, "request"),
    plan.durationMs !== undefined && `${plan.durationMs / 1000} s`,
  ];
  return [
    ["Server", `${publicUrl(server.url)} (${[server.software, server.protocol].filter(Boolean).join(", ")})`],
    ["Model", server.model || "not named"],
    ["Workload", `${dataset.name}: ${extent.filter(Boolean).join(" or ")}, ${describeLoad(plan)}`],
  ];
}

/** Only the names of headers are kept, since any may be a secret. */
function settingsOf({ flags, dataset, remote: { server, endpoint, generation }, workload, plan, threads }: Run) {
  return {
    command: "stress",
    url: publicUrl(server.url),
    protocol: server.protocol,
    software: server.software ?? null,
    model: server.model,
    tokenizer: flags.tokenizer ?? null,
    dataset: dataset.name,
    workload: workload.fingerprint,
    numPrompts: workload.count,
    repeatedPrompts: workload.repeatedPrompts,
    concurrency: plan.concurrency,
    load: plan.shape,
    durationS: flags.duration ?? null,
    warmup: plan.warmUp,
    workers: threads,
    seed: plan.seed,
    ...generation,
    extraBody: publicBody(generation.extraBody),
    headerNames: Object.keys(endpoint.headers),
    keepAlive: endpoint.keepAlive,
    timeoutS: flags.timeout,
    maxErrorRate: flags.maxErrorRate,
  };
}

export async function runStress(flags: StressFlags): Promise<number> {
  const search = { endpoint: endpointOf(flags), generation: generationOf(flags), protocol: flags.protocol };
  rateOf(flags);
  const source = flags.dataset ?? DEFAULT_DATASET;
  const outputs = new RunOutputs(flags, source);
  return withProgress(async (display) => {
    const dataset = await openDataset(source, display.update);
    const tokenizer = flags.tokenizer === undefined ? undefined : await tokenizerOf(flags.tokenizer, display.update);
    try {
      const prefersText = flags.dataset !== undefined && dataset.kind !== "file";
      const run = await prepare({ flags, dataset, tokenizer }, { ...search, prefersText }, display);
      return outputs.finish([await measure(run, outputs, display)]);
    } finally {
      await tokenizer?.close();
    }
  });
}
