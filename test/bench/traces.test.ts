import { existsSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { describe, expect, test } from "vitest";
import { openDataset } from "../../src/bench/datasets/dataset.ts";
import { plannedRequests } from "../../src/bench/load/plan.ts";
import { workloadFrom } from "../../src/bench/workload/plan.ts";
import { buildWorkload } from "../../src/bench/workload/workload.ts";
import { packagePath } from "../../src/paths.ts";
import { seededRandom } from "../../src/random.ts";
import { scratchFile } from "./support.ts";

const jsonLines = (records) => scratchFile(records.map((record) => JSON.stringify(record)).join("\n"));

async function workloadOf(source, options = {}) {
  const dataset = await openDataset(typeof source === "string" ? source : jsonLines(source), undefined, options);
  return buildWorkload(dataset, { form: "text", remote: true, ...options });
}

const listOf = (count, at) => Array.from({ length: count }, (_, index) => at(index));
const firstTurns = (workload) => listOf(workload.count, workload.requestAt);
const stepsOf = (workload, index = 0) => workload.stepsAt(index).map((step) => ({ ...step, ...step.request() }));
const tokensOf = ({ prompt }) => (typeof prompt === "string" ? prompt.split(" ") : [...prompt]);

function sharedTokens(a, b) {
  const [these, those] = [tokensOf(a), tokensOf(b)];
  const at = these.findIndex((token, at) => token !== those[at]);
  return at < 0 ? these.length : at;
}

function turnsOf(workload, index = 0) {
  const turns = [];
  const answer = { text: " a b c d", outputTokens: 4 };
  for (let turn = workload.requestAt(index); turn; turn = workload.nextTurn(turn, answer)) turns.push(turn);
  return turns;
}

/** A Weka request with blocks of 8 tokens, and a partial one. */
const call = (t, api_time, hash_ids, fields = {}) => ({
  t,
  type: "n",
  in: 8 * hash_ids.length + 3,
  out: 4,
  hash_ids,
  api_time,
  ...fields,
});
const subagent = (t, requests, fields = {}) => ({ t, type: "subagent", requests, ...fields });
const session = (requests, fields = {}) => ({ id: "s", block_size: 8, hash_id_scope: "local", requests, ...fields });
/** Each request as `agent.turn<those it waits for+delay`. */
const graphOf = async (requests, options) =>
  stepsOf(await workloadOf([session(requests)], options))
    .map(({ agent = 0, turn, after, delayMs }) => `${agent}.${turn}<${after}+${delayMs}`)
    .join(" ");

describe("a Weka session", () => {
  const SESSION = session(
    [
      { t: 0, type: "s", in: 260, out: 12, hash_ids: [1, 2, 3, 4], api_time: 0.4, think_time: 0 },
      subagent(0.6, [{ t: 0.6, type: "n", in: 130, out: 8, hash_ids: [20, 21], api_time: 0.3, think_time: 0 }]),
      { t: 1.4, type: "s", in: 390, out: 16, hash_ids: [1, 2, 3, 4, 5, 6], api_time: 0.5, think_time: 0.5 },
    ],
    { block_size: 64 },
  );

  test("has its lengths, its sharing and its think times, in any thread", async () => {
    const workload = await workloadOf(scratchFile(JSON.stringify(SESSION, null, 2)));
    expect(workload).toMatchObject({ count: 1, requestCount: 3, multiTurn: true, timed: false, notices: [] });
    const steps = stepsOf(workloadFrom(structuredClone(workload.plan)));
    expect(steps).toMatchObject([
      { turn: 0, agent: undefined, inputTokens: 260, outputTokens: 12, cacheableTokens: 0 },
      { turn: 0, agent: 1, inputTokens: 130, outputTokens: 8, cacheableTokens: 0, after: [0], delayMs: 200 },
      { turn: 1, agent: undefined, inputTokens: 390, outputTokens: 16, cacheableTokens: 256, after: [1], delayMs: 500 },
    ]);
    expect(steps.map((step) => tokensOf(step).length)).toEqual([260, 130, 390]);
    expect([sharedTokens(steps[0], steps[1]), sharedTokens(steps[0], steps[2])]).toEqual([0, 256]);
    expect(steps[0].prompt).toBe(workload.requestAt(0).prompt);
  });

  const [A, B, C] = [[1], [1, 2], [1, 2, 3]];
  test.each([
    [
      "subagents run together, and the next turn waits for both",
      [call(0, 1, A), subagent(1, [call(1, 5, [7])]), subagent(2, [call(2, 1, [8])]), call(8, 1, B)],
      "0.0<+0 1.0<0+0 2.0<0+1000 0.1<1,2+2000",
    ],
    [
      "a subagent in the background is joined by the first turn after its end",
      [call(0, 1, A), subagent(1, [call(1, 2, [7]), call(4, 5, [7, 8])]), call(3, 1, B), call(10, 1, C)],
      "0.0<+0 1.0<0+0 1.1<1+1000 0.1<0+2000 0.2<2,3+1000",
    ],
    [
      "duration_ms says when a subagent ended",
      [call(0, 1, A), subagent(1, [call(1, 1, [7])], { duration_ms: 9000 }), call(3, 1, B)],
      "0.0<+0 1.0<0+0 0.1<0+2000",
    ],
    [
      "a subagent's times may count from its own start",
      [call(0, 1, A), subagent(2, [call(0, 1, [7]), call(3, 1, [7, 8])]), call(7, 1, B)],
      "0.0<+0 1.0<0+1000 1.1<1+2000 0.1<2+1000",
    ],
    [
      "a subagent may have its own, or no request",
      [call(0, 1, A), subagent(1, []), subagent(1, [call(1, 1, [7]), subagent(2, [call(2, 1, [9])])]), call(3, 1, B)],
      "0.0<+0 2.0<0+0 3.0<1+0 0.1<2+0",
    ],
    ["a subagent may come first", [subagent(5, [call(5, 1, [7])]), call(7, 1, A)], "1.0<+0 0.0<0+1000"],
    [
      "an unrelated request that overlapped another runs beside it",
      [call(0, 9, A), call(2, 1, [7]), call(10, 1, B)],
      "0.0<+0 0.1<+2000 0.2<0,1+1000",
    ],
    ["a prompt that extends another waits for it", [call(0, 2.4, A), call(2, 1, B)], "0.0<+0 0.1<0+0"],
    ["think_time stands in for api_time", [call(0, null, A), call(9, 1, B, { think_time: 2 })], "0.0<+0 0.1<0+2000"],
  ])("%s", async (_, requests, graph) => expect(await graphOf(requests)).toBe(graph));

  test("--speed scales its waits, and --turns counts the main agent's", async () => {
    const requests = [call(0, 1, A), subagent(2, [call(2, 1, [7])]), call(5, 1, B), call(9, 1, C)];
    expect(await graphOf(requests, { speed: 4, turns: 2 })).toBe("0.0<+0 1.0<0+250 0.1<1+500");
  });

  test("stops at a request that the server has no room for, and says that it changed", async () => {
    const source = [session([call(0, 1, A), call(2, 1, C), call(4, 1, B)]), session([call(0, 1, C)])];
    const cut = await workloadOf(source, { sessionLen: 25 });
    expect(cut).toMatchObject({ requestCount: 1, skipped: { "total-too-long": 1 } });
    expect(cut.changes).toEqual([
      expect.stringContaining("stopped at a request over the context length"),
      expect.stringContaining("1 record over the context length"),
    ]);
    expect((await workloadOf(source, { maxTotalLen: 25 })).changes).toEqual([]);
  });

  test.each([
    ["local", 0],
    ["global", 8],
  ])("with %s ids, shares %d tokens with another, and none with another pass or run", async (hash_id_scope, tokens) => {
    const source = listOf(2, () => session([call(0, 1, A), call(1, 1, B)], { hash_id_scope }));
    const workload = await workloadOf(source, { count: 3, repeat: true });
    const [first, second, again] = firstTurns(workload);
    expect([sharedTokens(first, second), second.cacheableTokens]).toEqual([tokens, tokens]);
    for (const other of [again, workload.warmUpAt(0), (await workloadOf(source)).requestAt(0)])
      expect(sharedTokens(first, other)).toBeLessThan(4);
    expect(workload.requestCount).toBe(6);
    expect([0, 1].map((index) => plannedRequests({ shard: { index, count: 2 } }, workload))).toEqual([4, 2]);
  });

  test("a folder holds one session a file, in the order of their numbers", async () => {
    const folder = dirname(scratchFile("notes", "README.md"));
    for (const number of [10, 9])
      writeFileSync(join(folder, `trace_${number}.json`), JSON.stringify(session([call(0, 1, A, { out: number })])));
    expect(firstTurns(await workloadOf(folder)).map(({ outputTokens }) => outputTokens)).toEqual([9, 10]);
    writeFileSync(join(folder, "z.json"), '{"prompt": "Hi"}');
    await expect(workloadOf(folder)).rejects.toThrow("z.json is not a Weka session");
  });

  test.each([
    [session([call(0, 1, A), call(1, 1, B, { in: "many" })]), 'session "s" needs whole numbers of tokens as "in"'],
    [session([call(null, 1, A)]), 'has no time "t" in request 1'],
    [session([subagent(0, null)]), 'has no "requests" list'],
    [session([], { block_size: 0 }), '"block_size"'],
    [session([], { hash_id_scope: "user" }), '"hash_id_scope"'],
  ])("a faulty one is refused: %#", (record, message) => expect(workloadOf([record])).rejects.toThrow(message));
});

describe("rows with a session_id", () => {
  const row = (session_id, input_length, fields) => ({ session_id, input_length, output_length: 4, ...fields });

  test("are one conversation, with its delays, and each length is what the turn adds", async () => {
    const rows = [row("a", 40, { timestamp: 0 }), row("a", 10, { delay: 500 }), row("a", 12, { delay: 700 })];
    const workload = await workloadOf(rows);
    expect(workload).toMatchObject({ count: 1, requestCount: 3, timed: true, skipped: {} });
    const turns = turnsOf(workload);
    expect(turns.map(({ inputTokens }) => inputTokens)).toEqual([40, 54, 70]);
    expect(turns.map(({ delayMs }) => delayMs)).toEqual([undefined, 500, 700]);
    expect(turns[2].prompt.startsWith(`${turns[1].prompt} a b c d`)).toBe(true);
    expect(turns[2].cacheableTokens).toBeGreaterThanOrEqual(54);
  });

  test("may be anywhere in the file, and -n counts sessions by their start", async () => {
    const rows = [
      row("late", 7, { timestamp: 9000 }),
      row(1, 5, { timestamp: 1000 }),
      row("late", 8, { delay: 1 }),
      row(1, 6, { timestamp: 5000 }),
    ];
    for (const source of [rows, [rows[1], rows[0], rows[2], rows[3]]]) {
      const workload = await workloadOf(source, { count: 1, speed: 2 });
      expect(workload.requestCount).toBe(2);
      expect(turnsOf(workload).map(({ arrivalMs }) => arrivalMs)).toEqual([0, 2000]);
    }
  });

  test("give whole prompts where their hash_ids start as the first turn's", async () => {
    const rows = [row("a", 32, { hash_ids: [1, 2] }), row("a", 48, { hash_ids: [1, 2, 3], delay: 9 })];
    const workload = await workloadOf(rows);
    const steps = stepsOf(workload);
    expect(steps[1]).toMatchObject({ inputTokens: 48, cacheableTokens: 32, after: [0], delayMs: 9 });
    expect([sharedTokens(steps[0], steps[1]), workload.timed]).toEqual([32, false]);
  });

  test("are skipped with their first turn, and stop where the history is too long", async () => {
    const rows = [row("a", 99), row("b", 10), row("a", 1), row("b", 10), row("b", 10)];
    expect(await workloadOf(rows, { sessionLen: 30 })).toMatchObject({
      requestCount: 2,
      skipped: { "total-too-long": 1, "session-skipped": 1 },
    });
  });

  test.each([
    [[row("a", 1), row("a", 1, { delay: "soon" })], 'has "soon" as a "delay"'],
    [[row("a", 1), row("b", 1, { timestamp: 5 })], "its first row has none"],
  ])("a faulty time is refused: %#", (rows, message) => expect(workloadOf(rows)).rejects.toThrow(message));
});

describe("time units", () => {
  const rows = (times, fields) =>
    times.map((timestamp) => ({ timestamp, input_length: 40, output_length: 4, ...fields }));
  const lastDue = async (...given) => firstTurns(await workloadOf(...given)).at(-1).arrivalMs;

  test("Qwen-Bailian counts seconds", async () => {
    const columns = { chat_id: 0, parent_chat_id: -1, type: "text", turn: 1, hash_ids: [0, 1, 2] };
    const workload = await workloadOf(rows([0, 2.5, 5.25], columns));
    expect(firstTurns(workload).map(({ arrivalMs }) => arrivalMs)).toEqual([0, 2500, 5250]);
    expect(workload.notices).toEqual([expect.stringContaining("due after 5.3 s")]);
  });

  test.each([[[0, 2.5, 5.25]], [[1_700_000_000, 1_700_000_900]], [listOf(60, (at) => 2 * at)]])(
    "times that look like seconds need --time-unit: %#",
    async (times) => {
      await expect(workloadOf(rows(times))).rejects.toThrow("Add --time-unit s or --time-unit ms");
      const span = times.at(-1) - times[0];
      expect(await lastDue(rows(times), { timeUnit: "s" })).toBe(1000 * span);
      expect(await lastDue(rows(times), { timeUnit: "ms" })).toBe(span);
    },
  );

  test("other timestamps are milliseconds", async () => {
    expect(await lastDue(rows([0, 300.5, 950.25]))).toBe(950.25);
    expect(await lastDue(rows([1_700_000_000_000, 1_700_000_000_900]))).toBe(900);
  });
});

describe("Vidur's files", () => {
  const traffic = packagePath("../shared/data/traffic");

  test.skipIf(!existsSync(traffic))("give arrivals in seconds, or lengths alone (needs ../shared)", async () => {
    const timed = await workloadOf(join(traffic, "vidur-arrivals.csv"));
    expect(timed).toMatchObject({ count: 500, timed: true });
    expect(timed.requestAt(1)).toMatchObject({ arrivalMs: 4314.579, inputTokens: 396, outputTokens: 109 });
    const untimed = await workloadOf(join(traffic, "vidur-lengths-only.csv"));
    expect(untimed).toMatchObject({ count: 500, timed: false, notices: [] });
    expect(untimed.requestAt(0)).toMatchObject({ arrivalMs: undefined, inputTokens: 3772, outputTokens: 54 });
  });

  test("a column that is not used is named", async () => {
    const { notices } = await workloadOf(scratchFile("when,num_prefill_tokens,num_decode_tokens\n1,5,6\n", "a.csv"));
    expect(notices).toEqual([expect.stringContaining('not used: "when"')]);
  });
});

test("a trace's request fields are not sent, which changes the workload", async () => {
  const { changes } = await workloadOf([{ input_length: 5, output_length: 6, extra: { priority: 1 } }]);
  expect(changes).toEqual(['The request fields in "extra" were not sent.']);
});

test.each(["text", "ids"])("cacheableTokens is the longest prefix that an earlier prompt had, as %s", async (form) => {
  const random = seededRandom(3);
  const below = (limit) => Math.floor(random() * limit);
  const rows = listOf(120, () => {
    // The same id may follow different blocks, and the last block may be partial or have no id.
    const hash_ids = listOf(1 + below(5), () => [1, 2, "x"][below(3)]);
    return {
      timestamp: 1000 * below(50),
      input_length: 16 * hash_ids.length - 8 + below(17),
      output_length: 1,
      hash_ids,
    };
  });
  const requests = firstTurns(await workloadOf(rows, { form, vocabSize: 50_000, remote: false }));
  for (const [at, request] of requests.entries()) {
    const seen = Math.max(0, ...requests.slice(0, at).map((earlier) => sharedTokens(request, earlier)));
    expect(tokensOf(request)).toHaveLength(request.inputTokens);
    // Two passages may start with the same token or two by chance.
    expect(seen - request.cacheableTokens).toBeOneOf([0, 1, 2]);
  }
  expect(requests.filter(({ cacheableTokens }) => cacheableTokens > 16).length).toBeGreaterThan(40);
});
