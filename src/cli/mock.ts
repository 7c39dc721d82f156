import type { Command } from "commander";
import {
  DEFAULT_TOKENS,
  FAULTS,
  type Fault,
  FRAMINGS,
  MAX_TOKENS,
  MOCK_DEFAULTS,
  type MockSettings,
  USAGE_PLACES,
} from "../mock/settings.ts";
import { exitingWith } from "./exit.ts";
import { refuseFlags } from "./flags/command.ts";
import { collected, duration, integer, oneOf } from "./flags/values.ts";

interface MockFlags extends Omit<MockSettings, "models" | "framing" | `${string}Ms`> {
  modelName?: string[];
  framing?: MockSettings["framing"];
  ttft: number;
  gap: number;
  roleEvent?: number;
  hold: number;
}

const HOUR_MS = 3_600_000;
const milliseconds = duration("ms", { allowZero: true, max: HOUR_MS });

const AFTER_HELP = `
Faults:
${Object.entries(FAULTS)
  .map(([name, effect]) => `  ${name.padEnd(13)}${effect}`)
  .join("\n")}

Examples:
  llmbench mock --ttft 200 --gap 25
  llmbench mock --slots 1
  llmbench mock --fault error-event --fault-every 10`;

function refuseIdleFlags(command: Command, flags: MockFlags): void {
  const { fault, roleEvent = 0, ttft, reasoning, draftTokens = Number.POSITIVE_INFINITY, tokensPerChunk } = flags;
  if (!reasoning || reasoning === 1) refuseFlags(command, ["--think-tags"], "needs --reasoning, of at least 2 tokens.");
  if (draftTokens < tokensPerChunk - 1)
    refuseFlags(command, ["--draft-tokens"], `needs at least ${tokensPerChunk - 1}, one less than --tokens-per-chunk.`);
  if (fault === undefined) refuseFlags(command, ["--fault-after", "--fault-every", "--fault-count"], "needs --fault.");
  if (fault !== "pause" && fault !== "stall") refuseFlags(command, ["--hold"], "needs --fault pause or --fault stall.");
  if (fault !== "http-error") refuseFlags(command, ["--status"], "needs --fault http-error.");
  if (roleEvent > ttft) refuseFlags(command, ["--role-event"], `needs a time no later than --ttft (${ttft}).`);
}

function parseMockFlags({ modelName, framing = [], ttft, gap, roleEvent, hold, ...rest }: MockFlags): MockSettings {
  const models = modelName ?? MOCK_DEFAULTS.models;
  return { ...rest, models, framing, ttftMs: ttft, gapMs: gap, roleEventMs: roleEvent, holdMs: hold };
}

export function addMockCommand(program: Command): void {
  const defaults = MOCK_DEFAULTS;
  const length = integer(1, MAX_TOKENS);
  const command = program
    .command("mock")
    .summary("Serve answers with known timing, and faults on request")
    .description(
      "Serve chat, completions, Responses, Messages, embeddings and rerank with known timing, and faults on request. It needs no model",
    )
    .optionsGroup("Server:")
    .option("--host <address>", "where to listen", defaults.host)
    .option("--port <n>", "0 takes any free port", integer(0, 65_535), 8000)
    .option("--model-name <name>", "may be repeated (default: mock)", collected(String))
    .option("--api-key <key>", "refuse requests without this key")
    .option("--rate-limit <n>", "requests a second; the rest get 429 with Retry-After", integer(1))
    .option("--no-metrics", "serve no /metrics")
    .optionsGroup("Timing:")
    .option("--ttft <ms>", "from getting a slot to the first chunk", milliseconds, defaults.ttftMs)
    .option("--gap <ms>", "between chunks", milliseconds, defaults.gapMs)
    .option("--tokens <n>", `in every answer (default: the request's limit, else ${DEFAULT_TOKENS})`, length)
    .option("--slots <n>", "requests that generate at once (default: all)", integer(1))
    .optionsGroup("Dialect:")
    .option("--tokens-per-chunk <n>", "tokens in each chunk", length, defaults.tokensPerChunk)
    .option("--token-text <text>", "the text of every token", defaults.tokenText)
    .option("--role-event <ms>", "open chat streams with a role-only event at this time", milliseconds)
    .option("--reasoning [n]", "send a chat answer's first n tokens as reasoning (default: all)", length)
    .option("--think-tags", "put the reasoning in the content, between <think> tags")
    .option("--whole-tool-calls", "send each tool call in one chunk, when it is complete")
    .option(
      "--draft-tokens <n>",
      "report speculative decoding with drafts of this length; each chunk is a step",
      length,
    )
    .option("--dimensions <n>", "of each embedding", integer(1, 16_384), defaults.dimensions)
    .option("--usage <place>", `which event has it: ${USAGE_PLACES.join(", ")}`, oneOf(USAGE_PLACES), defaults.usage)
    .option("--framing <kind>", `may be repeated: ${FRAMINGS.join(", ")}`, collected(oneOf(FRAMINGS)))
    .option("--prefix-cache", "remember prompts, and report hits")
    .optionsGroup("Faults:")
    .option("--fault <name>", "one of those below", oneOf(Object.keys(FAULTS) as Fault[]))
    .option("--fault-after <n>", "spare this many requests first", integer(0), defaults.faultAfter)
    .option("--fault-every <n>", "then strike one request in this many", integer(1), defaults.faultEvery)
    .option("--fault-count <n>", "at most this many times", integer(1))
    .option("--hold <ms>", "how long a pause or a stall lasts", milliseconds, defaults.holdMs)
    .option("--status <code>", "of an http-error", integer(400, 599), defaults.status)
    .addHelpText("after", AFTER_HELP);
  command.action(
    exitingWith(async (flags: MockFlags) => {
      refuseIdleFlags(command, flags);
      return (await import("./run/mock.ts")).runMock(parseMockFlags(flags));
    }),
  );
}
