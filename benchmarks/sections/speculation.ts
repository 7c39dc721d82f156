// Speculative decoding against plain decoding, here and in llama.cpp, on answers that end by themselves.
import { createParser } from "eventsource-parser";
import { sum } from "simple-statistics";
import { request } from "undici";
import { openModel } from "../../src/engine/models/open.ts";
import { note } from "../cases.ts";
import { type Command, describeSetting, type Engine, type ModelUnderTest, skipSettings } from "../engines/engine.ts";
import { llamaCpp } from "../engines/llama-cpp.ts";
import { llmbench } from "../engines/llmbench.ts";
import { launchServer } from "../engines/process.ts";
import { bestSetting } from "../settings.ts";
import { BATCH_CHATS, CHATS, CODE_EDITS, WARM_UP } from "../speculation-prompts.ts";
import type { Round, Row } from "../table.ts";
import type { Section } from "./section.ts";

const LARGER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct";
const CONTEXT = 768;
/** Every row starts with llmbench, with drafts and then without. */
const OWN_ENTRANTS = 2;
/** An answer that reaches this has most likely fallen into a loop. */
const MAX_TOKENS = 400;
const BATCH_TOKENS = 32;
const BATCH_ROUNDS = 3;
/** The larger model is slower, so its sample is smaller. */
const LARGER_MODEL_TOKENS = 300;

/** llama.cpp's fastest n-gram drafts for each kind of text, of nine or more settings tried on SmolLM2-135M. */
const LLAMA_DRAFTS = {
  code: "--spec-type ngram-map-k --spec-ngram-map-k-size-n 3 --spec-ngram-map-k-size-m 15",
  chat: "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 3",
};

interface Workload {
  name: string;
  prompts: string[];
  temperature: number;
  llamaDrafts: string;
  /** At batch 1, no more prompts are sent once the first engine has given so many tokens. Default: all at once. */
  enoughTokens?: number;
}

const WORKLOADS = {
  code: { name: "Code edits", prompts: CODE_EDITS, temperature: 0, llamaDrafts: LLAMA_DRAFTS.code, enoughTokens: 800 },
  chat: { name: "Greedy chat", prompts: CHATS, temperature: 0, llamaDrafts: LLAMA_DRAFTS.chat, enoughTokens: 1500 },
  sampled: {
    name: "Chat at temperature 0.8",
    prompts: CHATS,
    temperature: 0.8,
    llamaDrafts: LLAMA_DRAFTS.chat,
    enoughTokens: 600,
  },
  batch: {
    name: `${BATCH_CHATS.length} chats at once`,
    prompts: BATCH_CHATS,
    temperature: 0,
    llamaDrafts: LLAMA_DRAFTS.chat,
  },
} satisfies Record<string, Workload>;

interface Entrant {
  setting: string;
  command(port: number): Command;
}

interface Answer {
  text: string;
  tokens: number;
  /** From its first token to its last. */
  decodeMs: number;
  ended: boolean;
}

async function chat(url: string, content: string, temperature: number, maxTokens: number): Promise<Answer> {
  const sampling = { temperature, top_k: 0, top_p: 1, min_p: 0, seed: 1, max_tokens: maxTokens };
  const fields = { messages: [{ role: "user", content }], stream: true, stream_options: { include_usage: true } };
  const sent = { method: "POST", body: JSON.stringify({ ...fields, ...sampling }) };
  const { statusCode, body } = await request(`${url}/v1/chat/completions`, sent);
  if (statusCode !== 200) throw new Error(`Status ${statusCode}: ${await body.text()}`);
  const answer = { text: "", tokens: 0, decodeMs: 0, ended: false };
  let firstMs: number | undefined;
  const parser = createParser({
    onEvent({ data }) {
      if (data === "[DONE]") return;
      const { choices: [choice] = [], usage } = JSON.parse(data);
      if (choice?.delta?.content) firstMs ??= performance.now();
      answer.text += choice?.delta?.content ?? "";
      answer.ended ||= choice?.finish_reason === "stop";
      answer.tokens = usage?.completion_tokens ?? answer.tokens;
    },
  });
  const decoder = new TextDecoder();
  for await (const bytes of body) parser.feed(decoder.decode(bytes, { stream: true }));
  if (firstMs === undefined || answer.tokens === 0) throw new Error("An answer had no text, or no usage.");
  return { ...answer, decodeMs: performance.now() - firstMs };
}

/**
 * The servers take turns on each prompt, as the machine drifts. A prompt counts only if the first server's answer ends
 * by itself. Another engine's answer may differ, and is left out if it does not end.
 */
async function decodeAlone(urls: string[], { prompts, temperature, enoughTokens = 0 }: Workload): Promise<Answer[][]> {
  const answers = urls.map((): Answer[] => []);
  for (const prompt of prompts) {
    for (const [index, url] of urls.entries()) {
      const answer = await chat(url, prompt, temperature, MAX_TOKENS);
      if (answer.ended) answers[index]?.push(answer);
      else if (index === 0) break;
    }
    if (sum(answers[0]?.map(({ tokens }) => tokens) ?? []) >= enoughTokens) break;
  }
  return answers;
}

/** Tokens a second, or NaN without an answer. */
function measureDecode(answers: Answer[]): number {
  return (1000 * sum(answers.map(({ tokens }) => tokens - 1))) / sum(answers.map(({ decodeMs }) => decodeMs));
}

async function measureBatch(url: string, { prompts, temperature }: Workload, round: number): Promise<number> {
  const began = performance.now();
  const answers = await Promise.all(
    prompts.map((prompt) => chat(url, `${round + 1}. ${prompt}`, temperature, BATCH_TOKENS)),
  );
  return (1000 * sum(answers.map(({ tokens }) => tokens))) / (performance.now() - began);
}

/** Each workload gets fresh servers, so none can draft from an answer that it gave before. */
async function measureRow(name: string, work: Workload, entrants: Entrant[]): Promise<Row> {
  const servers: Awaited<ReturnType<typeof launchServer>>[] = [];
  const rounds: Round[] = [];
  try {
    for (const { command } of entrants) servers.push(await launchServer(command));
    const urls = servers.map(({ url }) => url);
    for (const url of urls) await chat(url, WARM_UP.prompt, work.temperature, WARM_UP.tokens);
    if (work.enoughTokens === undefined) {
      for (let round = 0; round < BATCH_ROUNDS; round++) {
        const metrics: number[] = [];
        // The order alternates, so that the machine's drift favours no engine.
        for (const [index, url] of round % 2 ? [...urls.entries()].reverse() : urls.entries()) {
          metrics[index] = await measureBatch(url, work, round);
        }
        rounds.push({ metrics });
      }
    } else {
      const answers = await decodeAlone(urls, work);
      const texts = answers.slice(0, OWN_ENTRANTS).map((list) => list.map(({ text }) => text).join());
      if (new Set(texts).size > 1) throw new Error(`Speculation changed an answer in "${name}".`);
      rounds.push({ metrics: answers.map(measureDecode) });
      for (const list of answers) {
        note(`${name}: ${list.map((each) => `${each.tokens} at ${measureDecode([each]).toFixed(0)}/s`).join(", ")}`);
      }
    }
  } finally {
    for (const { stop } of servers) await stop();
  }
  for (const { metrics } of rounds) note(`${name}: ${metrics.map((metric) => metric.toFixed(1)).join(", ")}`);
  return { name, rounds, settings: entrants.map(({ setting }) => setting) };
}

async function enter(engine: Engine, work: Workload, flags = ""): Promise<Entrant> {
  const slots = work.enoughTokens === undefined ? work.prompts.length : 1;
  // Verifying a draft is a small batch, which may be fastest in another format than a single token is.
  const setting = await bestSetting(engine, slots > 1 || flags ? { batch: 1 } : { single: 1 });
  return {
    setting: [describeSetting(setting), flags].filter(Boolean).join(", "),
    command(port) {
      const command = engine.server?.(setting, { slots, longest: CONTEXT, total: slots * CONTEXT }, port) as Command;
      return { ...command, args: [...command.args, ...flags.split(" ").filter(Boolean)] };
    },
  };
}

/** The subject drafts for a larger model of its family. */
async function measureDraftModel(subject: ModelUnderTest, work: Workload): Promise<Row> {
  const model = await openModel(LARGER_MODEL);
  await model.fetchCheckpoint();
  const larger = { ...subject, name: model.name, folder: model.tokenizerFolder as string };
  const engines = [llmbench(larger, "", { specModel: subject.folder }), llmbench(larger)];
  const entrants = await Promise.all(engines.map((engine) => enter(engine, work)));
  return measureRow(`${work.name}, 360M with a draft model`, { ...work, enoughTokens: LARGER_MODEL_TOKENS }, entrants);
}

export const speculation: Section = async (setup) => {
  const { subject, peer, peers } = setup;
  const ours = [llmbench(subject, "llmbench, speculative", { specMethod: "ngram" }), llmbench(subject)];
  const llama = peer && peers.includes("llama.cpp") && skipSettings(await llamaCpp(subject), setup.skipSettings);
  const rows: Row[] = [];
  for (const work of Object.values(WORKLOADS)) {
    const entrants = await Promise.all(ours.map((engine) => enter(engine, work)));
    if (llama) entrants.push(await enter(llama, work, work.llamaDrafts), await enter(llama, work));
    rows.push(await measureRow(work.name, work, entrants));
  }
  if (subject.name.includes("SmolLM2-135M")) {
    for (const work of [WORKLOADS.code, WORKLOADS.chat]) {
      rows.push(await measureDraftModel(subject, work));
      if (llama) rows.at(-1)?.rounds[0]?.metrics.push(Number.NaN, Number.NaN);
    }
  }
  return {
    title: `${subject.name} with speculative decoding, output tokens a second`,
    columns: [...ours.map(({ name }) => name), ...(llama ? ["llama.cpp, speculative", "llama.cpp"] : [])],
    rows,
    notes: [
      "Drafts come from n-grams, unless a row says otherwise. At batch 1 the speed is that of decoding, over the answers " +
        `that ended within ${MAX_TOKENS} tokens. The batch's includes its prefill, and its answers are cut at ${BATCH_TOKENS}.`,
    ],
  };
};
