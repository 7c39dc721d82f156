import { randomInt } from "node:crypto";
import { InputError } from "../../errors.ts";
import type { Dataset } from "../datasets/dataset.ts";
import { counted, grouped } from "../words.ts";
import { type PlannedWorkload, workloadFrom } from "./plan.ts";
import { buildReplaySpec } from "./replay.ts";
import { buildOnePromptSpec, buildSampledSpec } from "./sampled.ts";
import type { SpecOptions, WorkloadSpec } from "./spec.ts";
import { buildSyntheticSpec } from "./synthetic.ts";
import type { WorkloadOptions } from "./types.ts";

const KINDS = { file: "a file of prompts", trace: "a trace", synthetic: "a synthetic dataset", prompt: "--prompt" };

function buildSpec(dataset: Dataset, options: SpecOptions): Promise<WorkloadSpec> {
  switch (dataset.kind) {
    case "file":
      return buildSampledSpec(dataset, options);
    case "trace":
      return buildReplaySpec(dataset, options);
    case "synthetic":
      return buildSyntheticSpec(dataset, options);
    case "prompt":
      return buildOnePromptSpec(dataset, options);
  }
}

function flagNotices(dataset: Dataset, options: WorkloadOptions): string[] {
  const { kind } = dataset;
  const { maxPromptLen, maxTotalLen, sessionLen = Infinity } = options;
  const hasTimes = kind === "file" && (dataset.times !== undefined || dataset.summary.hasDelays);
  const flags: [flag: string, isGiven: boolean, appliesTo: Dataset["kind"][]][] = [
    ["--max-prompt-len", maxPromptLen !== undefined, ["file", "trace"]],
    ["--max-total-len", maxTotalLen !== undefined, ["file", "trace"]],
    ["--no-shuffle", options.shuffle === false, ["file", "trace"]],
    ["--turns", (options.turns ?? 1) > 1, ["file", "synthetic", "trace"]],
    ["--speed", options.speed !== undefined && !hasTimes, ["trace"]],
    ["--time-unit", options.timeUnit !== undefined && !hasTimes, ["trace"]],
    ["--image-dir", options.imageDir !== undefined, ["file"]],
    ["--inputs-per-request", options.inputsPerRequest !== undefined, ["file", "synthetic"]],
  ];
  const notices = flags
    .filter(([, isGiven, appliesTo]) => isGiven && !appliesTo.includes(kind))
    .map(([flag]) => `${flag} has no effect on ${KINDS[kind]}.`);
  if ((kind === "file" || kind === "trace") && (maxTotalLen ?? 0) > sessionLen) {
    notices.push(`--max-total-len is lowered to the context length, ${grouped(sessionLen)}.`);
  }
  return notices;
}

/** The requests of a run. Cache busting aside, they are the same for the same dataset, tokenizer and options. */
export async function buildWorkload(dataset: Dataset, options: WorkloadOptions): Promise<PlannedWorkload> {
  const { form = "ids", seed = 0, remote = false, cacheBust = true } = options;
  if (options.inputsPerRequest !== undefined && form !== "inputs") {
    throw new InputError("--inputs-per-request is for embeddings and rerank. Add --protocol embeddings, or drop it.");
  }
  const isBusted = remote && cacheBust;
  const spec = await buildSpec(dataset, {
    ...options,
    key: isBusted ? (options.cacheKey ?? randomInt(2 ** 47)) : seed,
  });
  const { source, count, fingerprint, laterTurns = 0, repeatedPrompts = 0, sharesPrefixes = false } = spec;

  const notes = "source" in dataset ? dataset.source.notes : [];
  const notices = [...notes, ...flagNotices(dataset, options), ...spec.notices];
  if ("promptConfig" in source && source.promptConfig.joinsWords)
    notices.push("The tokenizer joins words, so made-up prompts have only about the lengths asked for.");
  if (repeatedPrompts > 0 && dataset.kind !== "prompt") {
    const among = count < Infinity ? ` of ${grouped(count)}` : "";
    notices.push(`An earlier prompt is repeated in ${counted(repeatedPrompts, "request")}${among}.`);
  }
  const facts = {
    count,
    requestCount: count + laterTurns,
    multiTurn: laterTurns > 0,
    timed: spec.timed ?? dataset.kind === "trace",
    exactLengths: form === "ids" || options.tokenizer !== undefined,
    expectsCacheHits: !cacheBust || sharesPrefixes || laterTurns > 0,
    fingerprint,
    repeatedPrompts,
    skipped: spec.skipped ?? {},
    notices,
    uses: spec.uses ?? { apis: [], fields: [], parts: [], models: [] },
    changes: spec.changes ?? [],
  };
  return workloadFrom({ facts, form, api: options.api, source });
}
