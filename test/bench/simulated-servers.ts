// Servers whose true timing is known. Their responses go through the real codecs, on a virtual clock.
import { prepareRecount, recountTokens } from "../../src/bench/load/recount.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { CHAT } from "../../src/bench/targets/apis/chat.ts";
import { Exchange } from "../../src/bench/targets/exchange.ts";
import { ResponseReader } from "../../src/bench/targets/http/response.ts";
import { responseReader } from "../../src/bench/targets/triton/outputs.ts";
import { draws } from "./simulated-runs.ts";
import { record } from "./support.ts";

const PROSE = `When a request arrives, the server reads its prompt and then writes one token at a time. Batching helps
throughput, although each user waits slightly longer; measurements of 12 or 64 clients show it. Nobody knew whether the
lighthouse keeper had returned, so we walked along the shore until it was dark and then went home to sleep.`;
const CHINESE = "请求到达以后服务器先读完提示词然后逐个生成词元批处理能提高吞吐量但是每位用户等得更久";

/** Words, word pieces, digits and punctuation; or one or two Chinese characters. */
const VOCABULARIES = {
  prose: ` ${PROSE.replaceAll("\n", " ")}`.match(/ ?[a-z]{1,7}|./gi),
  chinese: CHINESE.match(/.{1,3}/g).flatMap((three) => [three.slice(0, 2), three.slice(2)].filter(Boolean)),
};

/** An honest server of one token a chunk. A test or the generator changes some of this. */
export const PLAIN = {
  /** How events are laid out: vllm, llama.cpp, lmdeploy, completions, mistral, triton or unknown. */
  dialect: "vllm",
  language: "prose",
  requests: 12,
  promptTokens: 128,
  limit: 40,
  ttftMs: 100,
  gapMs: 20,
  jitter: 0,
  /** Tokens in the first chunk and in each later one. "speculative" is 1 to 4 at random. */
  firstChunk: 1,
  perChunk: 1,
  /** So many chunks are held back at the start, and then flushed together. */
  heldChunks: 1,
  /** Which tokens have no text: "tail", "head" or "scattered", and their share. */
  textless: undefined,
  textlessShare: 0.5,
  /** Whether a chunk with no text is sent. */
  sendsEmpty: true,
  /** The share of the output that is reasoning, and whether that is "streamed", "hidden" or "unreported". */
  reasoningShare: 0,
  reasoning: "streamed",
  /** So many tokens of the answer come before the reasoning. */
  beforeReasoning: 0,
  /** Only the usage's total counts the reasoning, as on Gemini. */
  reasoningInTotal: false,
  /** The usage adds so many tokens of hidden reasoning that were never generated. */
  inventedReasoning: 0,
  /** One answer in so many is held back, and flushed at its end. */
  buffersEvery: Infinity,
  /** "last", "continuous" or "none". */
  usage: "last",
  /** The usage's output count is the true one times this, plus `usageExtra`. */
  usageFactor: 1,
  usageExtra: 0,
  /** The output's length as a share of the limit, and the finish reason. */
  lengthShare: 1,
  finishReason: "length",
  /** The user allowed answers to stop early. */
  mayStop: false,
  contextTokens: Infinity,
  stallMs: 0,
  /** Empty deltas at this interval while the request waits for its first token. */
  keepAliveMs: Infinity,
  /** From the finish to the usage and the end of the stream. */
  trailerMs: 0,
  hasTokenizer: false,
};

/** Each token's text and the time that it was generated, from when the request was sent. */
function generate(server, { random, around }) {
  const {
    limit,
    lengthShare,
    textless,
    textlessShare,
    reasoningShare,
    gapMs,
    jitter,
    beforeReasoning: before,
  } = server;
  const count = Math.max(1, Math.round(limit * lengthShare));
  const vocabulary = VOCABULARIES[server.language];
  const offset = Math.floor(random() * vocabulary.length);
  const stallsAt = Math.floor(count * (0.55 + 0.3 * random()));
  let atMs = around(server.ttftMs, jitter);
  return Array.from({ length: count }, (_, at) => {
    if (at > 0) atMs += around(gapMs, jitter) + (at === stallsAt ? server.stallMs : 0);
    const hasNoText = {
      tail: at >= count * (1 - textlessShare),
      head: at < count * textlessShare,
      scattered: at > 0 && random() < textlessShare / 4,
    }[textless];
    const text = hasNoText ? "" : vocabulary[(offset + at) % vocabulary.length];
    return { atMs, text, isReasoning: at >= before && at - before < count * reasoningShare };
  });
}

function bundle(server, tokens, { random }, index) {
  const shown = tokens.filter(({ isReasoning }) => server.reasoning === "streamed" || !isReasoning);
  const chunks = [];
  for (let from = 0; from < shown.length; ) {
    const later = server.perChunk === "speculative" ? 1 + Math.floor(4 * random()) : server.perChunk;
    const own = shown.slice(from, from + (chunks.length === 0 ? server.firstChunk : later));
    from += own.length;
    const text = own.map((token) => token.text).join("");
    const soFar = tokens.indexOf(own.at(-1)) + 1;
    chunks.push({ atMs: own.at(-1).atMs, text, isReasoning: own[0].isReasoning, soFar });
  }
  const held = (index + 1) % server.buffersEvery === 0 ? chunks : chunks.slice(0, server.heldChunks);
  for (const chunk of held) chunk.atMs = held.at(-1).atMs;
  return chunks;
}

/** The events of a response, each with its time. */
function encode(server, chunks, tokens) {
  const { dialect, finishReason } = server;
  const endMs = tokens.at(-1).atMs;
  const input = Math.min(server.promptTokens, server.contextTokens);
  const claim = (count) => Math.round(count * server.usageFactor) + server.usageExtra;
  const usage = (count) => {
    const real =
      server.reasoning === "unreported" ? 0 : tokens.slice(0, count).filter((each) => each.isReasoning).length;
    const output = claim(count) + server.inventedReasoning;
    const counts = { prompt_tokens: input, completion_tokens: output, total_tokens: input + output };
    if (server.reasoningInTotal) return { ...counts, completion_tokens: output - real };
    return { ...counts, completion_tokens_details: { reasoning_tokens: real + server.inventedReasoning } };
  };
  const choice = ({ text, isReasoning }) => {
    if (dialect === "completions") return { text };
    if (dialect === "unknown" && isReasoning) return { delta: { thought: { value: text } } };
    if (dialect === "mistral" && isReasoning)
      return { delta: { content: [{ type: "thinking", thinking: [{ type: "text", text }] }] } };
    const role = dialect === "lmdeploy" ? "assistant" : undefined;
    return { delta: { role, [isReasoning ? "reasoning_content" : "content"]: text } };
  };
  const sent = chunks.filter((chunk) => chunk.text !== "" || server.sendsEmpty);
  const events = [];
  if (dialect === "triton") {
    let counted = 0;
    for (const chunk of new Set([...sent, ...chunks.slice(-1)])) {
      const counts = { num_input_tokens: input, num_output_tokens: claim(chunk.soFar) - counted };
      counted = claim(chunk.soFar);
      const finish_reason = chunk === chunks.at(-1) ? finishReason : undefined;
      events.push([chunk.atMs, { text_output: chunk.text, finish_reason, ...(server.usage !== "none" && counts) }]);
    }
    return events;
  }

  if (["vllm", "llama.cpp", "mistral", "unknown"].includes(dialect))
    events.push([1, { choices: [{ delta: { role: "assistant", content: dialect === "llama.cpp" ? null : "" } }] }]);
  for (let atMs = server.keepAliveMs; atMs < tokens[0].atMs; atMs += server.keepAliveMs)
    events.push([atMs, { choices: [choice({ text: "" })] }]);
  const finishesApart = dialect === "llama.cpp" || sent.length === 0 || sent.at(-1) !== chunks.at(-1);
  for (const chunk of sent) {
    const finish_reason = chunk === chunks.at(-1) && !finishesApart ? finishReason : null;
    const running = server.usage === "continuous" ? usage(chunk.soFar) : undefined;
    events.push([chunk.atMs, { choices: [{ ...choice(chunk), finish_reason }], usage: running }]);
  }
  if (finishesApart) events.push([endMs + 0.05, { choices: [{ delta: {}, finish_reason: finishReason }] }]);
  const trailerMs = endMs + 0.1 + server.trailerMs;
  if (server.usage !== "none") events.push([trailerMs, { choices: [], usage: usage(tokens.length) }]);
  return [...events, [trailerMs, "[DONE]"]];
}

function openCodec({ dialect }, exchange) {
  if (dialect !== "triton") return CHAT;
  const read = responseReader({ stream: true }, exchange);
  return { read: (json) => read((name) => json[name]), finishesWithBody: true };
}

async function respond(server, run, index, sentMs, random) {
  const tokens = generate(server, random);
  const chunks = bundle(server, tokens, random, index);
  const { promptTokens: inputTokens, limit: outputTokens, hasTokenizer } = server;
  const request = { index, turn: 0, prompt: "word ".repeat(inputTokens), inputTokens, outputTokens };
  const context = { keepText: true, streamed: true, inputSource: "workload", onChunk() {}, suspendedMs: () => 0 };
  const exchange = new Exchange(request, context);
  const reader = new ResponseReader(openCodec(server, exchange), exchange, 200, undefined);
  exchange.start(sentMs);
  for (const [atMs, event] of encode(server, chunks, tokens)) {
    exchange.stamp(sentMs + atMs, 0);
    reader.data(Buffer.from(`data: ${typeof event === "string" ? event : JSON.stringify(event)}\n\n`));
  }
  reader.end();

  const reply = await exchange.reply;
  const { text, evidence, readLag, ...facts } = reply;
  const measured = record({ ...facts, run, index, dueMs: sentMs, askedTokens: outputTokens });
  const recount = hasTokenizer && prepareRecount(measured, reply);
  const textTokens = tokens.filter((each) => each.text && (server.reasoning === "streamed" || !each.isReasoning));
  const tokenizer = { encode: async () => new Int32Array(textTokens.length) };

  // The truth is what an observer at the socket would say who knew how many tokens each chunk stands for.
  const arrived = chunks.filter((chunk) => chunk.text !== "" || server.sendsEmpty);
  const first = arrived.findLast(({ atMs }) => atMs === arrived[0].atMs);
  const e2eMs = tokens.at(-1).atMs;
  const tpotMs =
    first && first.soFar < tokens.length ? (e2eMs - first.atMs) / (tokens.length - first.soFar) : undefined;
  return {
    record: recount ? await recountTokens(measured, recount, tokenizer) : measured,
    truth: { ttftMs: first?.atMs, tpotMs, e2eMs, tokens: tokens.length },
  };
}

/** One client's run against the server: the report, and the true means and throughput. */
export async function runOnServer(changes, seed = 0) {
  const server = { ...PLAIN, ...changes };
  const random = draws(seed);
  const run = { ...record().run, planned: server.requests, streamed: true, expectsShortOutput: server.mayStop };
  const responses = [];
  for (let index = 0; index < server.requests; index++)
    responses.push(await respond(server, run, index, responses.at(-1)?.record.endMs ?? 0, random));
  const records = responses.map((each) => each.record);
  const mean = (name) => {
    const values = responses.flatMap(({ truth }) => truth[name] ?? []);
    return values.length > 0 ? values.reduce((a, b) => a + b) / values.length : undefined;
  };
  const truth = {
    ttftMs: mean("ttftMs"),
    tpotMs: mean("tpotMs"),
    e2eMs: mean("e2eMs"),
    throughput: (1000 * mean("tokens") * server.requests) / records.at(-1).endMs,
  };
  const report = buildReport(records, { maxErrorRate: 0, slo: server.slo, server: server.identity });
  const { ttftMs, tpotMs, e2eMs, outputTokensPerS } = report;
  const measured = { ttftMs: ttftMs?.mean, tpotMs: tpotMs?.mean, e2eMs: e2eMs?.mean, throughput: outputTokensPerS };
  const codes = report.findings.map(({ code }) => code).filter((code) => code !== "few-samples");
  return { report, records, codes, truth, measured };
}

const FAULTS = {
  "counts the prompt as output": (server, { pick }) => ({
    usageExtra: server.promptTokens,
    usage: pick("last", "continuous"),
  }),
  "claims the limit, and stops halfway": (_, { pick }) => ({
    lengthShare: 0.5,
    usageFactor: 2,
    usage: pick("last", "continuous"),
  }),
  "claims twice its tokens": () => ({ usageFactor: 2, usage: "last" }),
  "claims half its tokens": () => ({ usageFactor: 0.5, usage: "last" }),
  "ignores the limit": (_, { pick }) => ({ lengthShare: pick(1.5, 3) }),
  "stops early": (_, { pick }) => ({ lengthShare: pick(0.1, 0.5), finishReason: pick("stop", null), mayStop: false }),
  "cuts the output at its context": () => ({ lengthShare: 0.5, finishReason: "length" }),
  "truncates the prompt": () => ({ promptTokens: 4000, contextTokens: 2048, usage: "last" }),
  "hides reasoning and does not say": () => ({ reasoningShare: 0.6, reasoning: "unreported" }),
  "uses an unknown field": () => ({ dialect: "unknown", reasoningShare: 0.5, reasoning: "streamed" }),
  "gives no way to count": () => ({
    usage: "none",
    perChunk: 4,
    lengthShare: 0.7,
    finishReason: "stop",
    mayStop: true,
  }),
};

/** Whether the server is honest, and the metrics that no client could have checked. It looks only at the settings. */
function judgeEvidence(server, fault) {
  const { textless, sendsEmpty, usage, finishReason, hasTokenizer } = server;
  const bundles = server.perChunk !== 1 || server.firstChunk > 1;
  const hides = server.reasoningShare > 0 && server.reasoning !== "streamed";
  const hidesUnreported = hides && (server.reasoning === "unreported" || usage === "none");
  // These tokens leave neither text nor an event of their own.
  const leavesNoTrace = hidesUnreported || (textless !== undefined && (bundles || !sendsEmpty));
  const hasCount = usage !== "none" || finishReason === "length";
  const hidesStart = hidesUnreported || (textless === "head" && !sendsEmpty);
  const isHonest = !fault && !hidesStart && (hasCount || (!leavesNoTrace && (hasTokenizer || !bundles)));

  // Only prose at one token a chunk, or a tokenizer, shows how many tokens a text is.
  const textShowsCount = hasTokenizer || (server.language === "prose" && !bundles);
  const claimed = usage === "none" ? 1 : server.lengthShare * server.usageFactor;
  const isPlausibleLie = hasCount && claimed !== server.lengthShare && (server.mayStop ? claimed <= 1 : claimed === 1);
  // Honest servers count a dozen unsent markers around hidden reasoning.
  const passesForMarkers = hides && server.limit * (claimed - server.lengthShare) <= 16 && claimed > server.lengthShare;
  const countIsUnknowable = hasCount
    ? isPlausibleLie && (!textShowsCount || leavesNoTrace || passesForMarkers)
    : leavesNoTrace;
  // The first chunk's size shows only in its text, unless the usage is continuous.
  const startIsUnknowable =
    usage !== "continuous" &&
    leavesNoTrace &&
    !(hidesUnreported && textShowsCount && !textless) &&
    (bundles || hidesStart || server.heldChunks > 1) &&
    (textless !== "tail" || hidesUnreported);
  const unknowable = countIsUnknowable ? ["throughput", "tpotMs"] : startIsUnknowable ? ["tpotMs"] : [];
  return { isHonest, unknowable };
}

/** A seeded server. An honest one does what is asked, accounts for its tokens, and gives some way to count them. */
export function drawServer(seed) {
  const random = draws(seed + 1_000_000);
  const { pick } = random;
  const server = {
    ...PLAIN,
    dialect: pick("vllm", "llama.cpp", "lmdeploy", "completions", "mistral", "triton"),
    language: pick("prose", "prose", "prose", "chinese"),
    requests: 8,
    limit: pick(32, 64, 128),
    ttftMs: pick(40, 200, 1500),
    gapMs: pick(4, 20, 60),
    jitter: pick(0, 0.05, 0.15),
    usage: pick("last", "last", "continuous", "none"),
    stallMs: pick(0, 0, 0, 2000),
    keepAliveMs: pick(Infinity, Infinity, Infinity, 400),
    trailerMs: pick(0, 0, 80),
    hasTokenizer: pick(false, false, true),
    ...pick(
      {},
      {},
      {},
      { firstChunk: 4, perChunk: 4 },
      { perChunk: 4 },
      { perChunk: "speculative" },
      { firstChunk: 10 },
      { heldChunks: 6 },
    ),
    ...pick(
      {},
      {},
      {
        textless: pick("tail", "head", "scattered"),
        textlessShare: pick(0.1, 0.3, 0.7),
        sendsEmpty: pick(true, true, false),
      },
    ),
    ...pick(
      {},
      {},
      {
        reasoningShare: pick(0.3, 0.6),
        reasoning: pick("streamed", "hidden"),
        reasoningInTotal: pick(false, false, true),
      },
    ),
    ...pick({}, {}, {}, { lengthShare: 0.7, finishReason: "stop", mayStop: true }),
  };
  const fault = pick(true, false) ? pick(...Object.keys(FAULTS)) : undefined;
  Object.assign(server, fault && FAULTS[fault](server, random));
  // These routes have no field for reasoning, nor for its count.
  if (["completions", "triton"].includes(server.dialect) && server.reasoning !== "unreported")
    server.reasoningShare = 0;
  return { server, fault, ...judgeEvidence(server, fault) };
}

/**
 * Runs the seeded servers. `wrong` lists `valid` runs over 5% from the truth, and `doubted` honest ones not `valid`. A
 * wrong metric is `excused` only if the server left no sign of the truth, and the report says that it was not checked.
 */
export async function surveyServers(fromSeed, toSeed) {
  const survey = { wrong: [], doubted: [], honest: 0, valid: 0, excused: 0 };
  for (let seed = fromSeed; seed < toSeed; seed++) {
    const { server, fault, isHonest, unknowable } = drawServer(seed);
    const { report, codes, truth, measured } = await runOnServer(server, seed);
    const isValid = report.verdict === "valid";
    const isOff = (name) => truth[name] !== undefined && !(Math.abs(measured[name] / truth[name] - 1) <= 0.05);
    const off = isValid ? Object.keys(truth).filter(isOff) : [];
    const isDisclosed = report.checksNotMade.some(({ code }) => code === "token-count");
    const isExcused = isDisclosed && off.every((name) => unknowable.includes(name));
    if (off.length > 0 && isExcused) survey.excused++;
    else if (off.length > 0) survey.wrong.push({ seed, fault, off, truth, measured, server });
    if (isHonest && !isValid) survey.doubted.push({ seed, codes, server });
    if (isHonest) survey.honest++;
    if (isValid) survey.valid++;
  }
  return survey;
}
