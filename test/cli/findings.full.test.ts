import { setTimeout as sleep } from "node:timers/promises";
import { expect, test } from "vitest";
import { stressOn } from "./findings-support.ts";

// The mock's times are long, so that a busy machine can't blur them.
const PACED = { ttftMs: 100, gapMs: 50 };
/** The check is the first request, and is spared. */
const SOME = { faultAfter: 1, faultEvery: 4 };

test.each([
  [
    "serialised",
    { ttftMs: 50, gapMs: 50, slots: 1 },
    "--rate 10 --arrival constant -n 12 --max-tokens 10",
    /at most 1 request at once/,
  ],
  [
    "serialised",
    { ...PACED, slots: 2, metrics: false },
    "-c 12 -n 24 --max-tokens 6",
    /at most 2 requests at once while up to 12/,
  ],
  ["serialised", { ...PACED, slots: 1 }, "-c 6 -n 14 --max-tokens 5 --no-stream", /about 1 request at once/],
  [
    "stall",
    { ...PACED, ...SOME, fault: "stall", faultCount: 1, holdMs: 4000 },
    "-c 8 -n 8 --max-tokens 40",
    /^All 8 streams fell silent for/,
  ],
  [
    "kv-thrash",
    { ...PACED, ...SOME, fault: "pause", holdMs: 100 },
    "-c 8 -n 8 --max-tokens 10",
    /counted 2 preemptions/,
  ],
  [
    "kv-thrash",
    { ...PACED, ...SOME, fault: "pause", holdMs: 2000, metrics: false },
    "-c 12 -n 12 --max-tokens 80",
    /paused and resumed \d+ times while others flowed/,
  ],
  [
    "buffered-stream",
    { ...PACED, fault: "buffer" },
    "-c 4 -n 4 --max-tokens 30",
    /^4 answers .* all at once.*proxy_buffering off/,
  ],
])("%s, on %j", async (code, options, flags, message) => {
  const { status, codes, messages } = await stressOn(options, flags);
  expect(messages[code]).toMatch(message);
  expect([status, codes.filter((other) => other !== code)]).toEqual([0, []]);
});

test("lost-final, once a stream has been silent for --timeout", async () => {
  const { status, codes, messages, result } = await stressOn(
    { ...SOME, fault: "silence" },
    "-c 4 -n 4 --max-tokens 9 --timeout 5",
  );
  expect([status, codes, result.shares.timeout]).toEqual([1, ["errors", "lost-final"], 0.25]);
  expect(messages["lost-final"]).toContain("1 hung until the timeout. 1 had every token");
});

test("a client that is held up blames itself, not the server", async () => {
  let requests = 0;
  const { result, codes, messages } = await stressOn(PACED, "-c 8 -n 8 --max-tokens 30", async ({ method }, client) => {
    if (method !== "POST" || ++requests !== 9) return;
    client.kill("SIGSTOP");
    await sleep(3000);
    client.kill("SIGCONT");
  });
  expect([result.verdict, codes, messages["client-lag"]]).toEqual([
    "suspect",
    [],
    expect.stringContaining("fell behind"),
  ]);
});

test.each([
  ["reasoning in chunks of four", { reasoning: true, tokensPerChunk: 4, roleEventMs: 10 }, "-c 32 -n 32"],
  ["a slow first token", { ttftMs: 1500, gapMs: 10 }, "--rate 20 -n 50"],
  ["no usage, and a stream that stays open", { usage: "none", fault: "stay-open" }, "-c 8 -n 8"],
  ["hits that --prompt asks for", { prefixCache: true }, `-c 2 -n 2 --prompt ${"word\n".repeat(200)}`],
])("no finding for %s", async (_, options, flags) => {
  const { status, codes } = await stressOn({ ...PACED, ...options }, `--max-tokens 24 ${flags}`);
  expect([status, codes]).toEqual([0, []]);
});
