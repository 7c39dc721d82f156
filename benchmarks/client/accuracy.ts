import { grouped, megabytes } from "../../src/bench/words.ts";
import { messageOf } from "../../src/errors.ts";
import { forkMock, type MockProcess } from "../../src/mock/process.ts";
import { note } from "../cases.ts";
import { type Outcome, TOKENIZER } from "./outcome.ts";
import { type Load, type Measured, stress, TOOLS, type ToolName } from "./tools.ts";

const TTFT_MS = 50;
const TOKENS = 100;
/** llmbench starts quickly, so it is run this many times, and the median run is shown. */
const OWN_RUNS = 3;

export interface AccuracyCase extends Pick<Load, "streams" | "requests" | "staggerS" | "imageSize"> {
  /** Default: chat. */
  route?: Load["route"];
  gapMs: number;
  most: { medianMs: number; p99Ms?: number; tpotShare?: number; bytes?: number; shareOfPeers?: number };
}

/** These have the request counts of vllm-bench's published test. */
const AT_ONCE: AccuracyCase[] = [
  { streams: 100, requests: 200, gapMs: 10, most: { medianMs: 4, shareOfPeers: 0.2 } },
  { streams: 500, requests: 500, gapMs: 10, most: { medianMs: 15, shareOfPeers: 0.2 } },
  { streams: 1000, requests: 1000, gapMs: 10, most: { medianMs: 20, shareOfPeers: 0.2 } },
];

const atOnce = (route?: Load["route"]) =>
  Object.fromEntries(AT_ONCE.map((work) => [`${route ? `${route}-` : ""}${work.streams}`, { ...work, route }]));

export const ACCURACY_CASES: Record<string, AccuracyCase> = {
  staggered: {
    streams: 1000,
    requests: 2000,
    staggerS: 5,
    gapMs: 50,
    most: { medianMs: 2, p99Ms: 10, tpotShare: 0.01, bytes: 250e6 },
  },
  ...atOnce(),
  ...atOnce("responses"),
  ...atOnce("messages"),
  // A synthetic JPEG of this size has 1.0 MB, which is 1.3 MB in base64.
  images: { streams: 100, requests: 300, gapMs: 10, imageSize: "1792x1792", most: { medianMs: 5 } },
};

interface Row extends Measured {
  tool: ToolName;
  mockLateMs: number;
}

async function rowOf(tool: ToolName, load: Load, mock: MockProcess): Promise<Row> {
  await mock.takeStats();
  const measured = await TOOLS[tool](load);
  const mockLateMs = (await mock.takeStats()).lateness.firstTokenMs?.p50 as number;
  note(`${tool}: median TTFT ${grouped(measured.ttftP50, 1)} ms, p99 ${grouped(measured.ttftP99, 1)} ms`);
  return { tool, ...measured, mockLateMs };
}

function checksOf({ gapMs, most }: AccuracyCase, ours: Row, peers: Row[]): Outcome["checks"] {
  const addedMs = ours.ttftP50 - TTFT_MS;
  const bestPeerMs = Math.min(...peers.map(({ ttftP50 }) => ttftP50 - TTFT_MS));
  const metrics: [name: string, value: number, limit: number | undefined][] = [
    ["ms added to median TTFT", addedMs, most.medianMs],
    ["ms added to p99 TTFT", ours.ttftP99 - TTFT_MS, most.p99Ms],
    ["error in TPOT, as a share", Math.abs(ours.tpotP50 / gapMs - 1), most.tpotShare],
    ["bytes of memory", ours.own?.peakMemoryBytes as number, most.bytes],
    ["of the best other tool's error", addedMs / bestPeerMs, peers.length > 0 ? most.shareOfPeers : undefined],
  ];
  return metrics.flatMap(([name, value, limit]) =>
    limit === undefined
      ? []
      : [{ target: `At most ${limit} ${name}: ${Number(value.toPrecision(3))}`, met: value <= limit }],
  );
}

function cellsOf({ tool, completed, ttftP50, ttftP99, tpotP50, mockLateMs, own }: Row, gapMs: number): string[] {
  const judged = own && [own.verdict, ...own.findings.map(({ code }) => code), megabytes(own.peakMemoryBytes)];
  const errors = [ttftP50 - TTFT_MS, ttftP99 - TTFT_MS, mockLateMs, 100 * (tpotP50 / gapMs - 1)];
  return [tool, grouped(completed), ...errors.map((error) => grouped(error, 1)), judged?.join(", ") ?? ""];
}

export async function accuracy(work: AccuracyCase, peerNames: ToolName[]): Promise<Outcome> {
  const mock = await forkMock({ ttftMs: TTFT_MS, gapMs: work.gapMs });
  const target = { url: mock.url, model: "mock", tokenizer: TOKENIZER, route: work.route ?? "chat/completions" };
  const load = { ...work, ...target, inputTokens: 128, outputTokens: TOKENS };
  try {
    // The mock is the reference, so its code is compiled before anyone is timed against it.
    await stress(["--url", `${mock.url}/v1/${load.route}`, "-c", 200, "-n", 1000, "--max-tokens", 5]);
    const runs: Row[] = [];
    while (runs.length < OWN_RUNS) runs.push(await rowOf("llmbench", load, mock));
    const ours = runs.sort((a, b) => a.ttftP50 - b.ttftP50)[OWN_RUNS >> 1] as Row;
    const peers: Row[] = [];
    for (const tool of work.route || work.imageSize ? [] : peerNames) {
      await rowOf(tool, load, mock).then(
        (row) => peers.push(row),
        (error) => note(`${tool} is left out: ${messageOf(error)}`),
      );
    }
    const header = ["Tool", "Completed", "Added to p50", "Added to p99", "Mock late, p50", "TPOT error %", "It says"];
    const table = [header, ...[ours, ...peers].map((row) => cellsOf(row, work.gapMs))];
    return { table, checks: checksOf(work, ours, peers) };
  } finally {
    await mock.close();
  }
}
