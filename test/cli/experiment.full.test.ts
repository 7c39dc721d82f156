// biome-ignore-all lint/suspicious/noTemplateCurlyInString: ${NAME} is the file's own syntax.
import { existsSync, readdirSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { mockServer } from "../mock/support.ts";
import { BIN, Shell } from "./support.ts";

const PATIENT = { timeout: 60_000 };
const WORKLOAD = 'dataset: "random:in=8,out=4"';
/** The shell becomes the mock, so `pid` has the server's process id. */
const mockCommand = (flags = "") =>
  `[sh, -c, 'echo $$ > pid; exec "$@"', sh, ${process.execPath}, ${BIN}, mock, --port, "{port}", ${flags}]`;

function experiment(text: string, env: NodeJS.ProcessEnv = {}): Shell {
  const shell = new Shell(env);
  writeFileSync(shell.path("e.yaml"), text);
  return shell;
}

function listRecordFiles(shell: Shell): string[] {
  const folder = shell.path("llmbench-results/e/runs");
  return existsSync(folder) ? readdirSync(folder).map((name) => `${folder}/${name}/records.jsonl`) : [];
}

/** Resolves once the run of the load `label` has saved a record. */
function waitForRecords(shell: Shell, label: string): Promise<unknown> {
  const hasRecords = (path: string) => path.includes(`_${label}_`) && existsSync(path) && readFileSync(path).length > 0;
  return vi.waitUntil(() => listRecordFiles(shell).some(hasRecords), PATIENT);
}

const readPid = (shell: Shell) => Number(readFileSync(shell.path("pid"), "utf8"));
const SHORT_THEN_LONG = "loads: [{ label: short, concurrency: 1 }, { label: long, concurrency: 1, duration: 60 }]";

test.for([
  [["SIGINT"], 130],
  [["SIGINT", "SIGTERM"], 130],
  [["SIGTERM"], 130],
  [["SIGHUP"], null],
  [["SIGKILL"], null],
] as const)("%j stops the server, and the finished run is kept", async ([signals, status]) => {
  const shell = experiment(`${WORKLOAD}\nservers: [{ command: ${mockCommand()} }]\n${SHORT_THEN_LONG}`);
  const { child, ended } = shell.start(["run", "e.yaml"]);
  await waitForRecords(shell, "long");
  for (const signal of signals) child.kill(signal);
  expect((await ended).status).toBe(status);
  await vi.waitUntil(() => !existsSync(`/proc/${readPid(shell)}`), PATIENT);
  expect((await shell.run("run", "e.yaml", "--dry-run")).stdout).toMatch(/short: 1 run, 1 finished\n.*long: 1 run\n/);

  // Even a lock that SIGKILL left does not stop the next run.
  writeFileSync(shell.path("e.yaml"), readFileSync(shell.path("e.yaml"), "utf8").replace("60", "0.2"));
  expect((await shell.run("run", "e.yaml", "--json", "r.json")).stderr).toContain("Kept 1 of 2 runs");
  expect(shell.json("r.json")).toMatchObject({ runs: [{}, {}], failures: [] });
});

test("a server that dies fails the runs that it has left, and the next server goes on", async () => {
  const { url } = await mockServer();
  const shell = experiment(`${WORKLOAD}
servers: [{ label: doomed, command: ${mockCommand()} }, { label: other, url: "${url}" }]
loads: [{ label: short, concurrency: 1 }, { label: long, concurrency: 1, duration: 3 }, { label: last, concurrency: 2 }]`);
  const { ended } = shell.start(["run", "e.yaml", "--json", "r.json"]);
  await waitForRecords(shell, "long");
  process.kill(readPid(shell), "SIGKILL");
  expect((await ended).status).toBe(1);
  const reason = expect.stringContaining("killed by SIGKILL");
  expect(shell.json("r.json").failures).toMatchObject(
    ["long", "last"].map((load) => ({ server: "doomed", load, reason })),
  );
  expect(shell.json("r.json").runs).toHaveLength(4);

  const { stderr } = await shell.run("run", "e.yaml", "--json", "r.json");
  expect(stderr.match(/^\[.*/gm)?.map((line) => line.split(" ").at(-1))).toEqual(["last", "long"]);
  expect(shell.json("r.json").failures).toEqual([]);
});

test("a second run at the same time is refused", async () => {
  const { url } = await mockServer();
  const shell = experiment(`${WORKLOAD}\nservers: [{ url: "${url}" }]\n${SHORT_THEN_LONG}`);
  shell.start(["run", "e.yaml"]);
  await waitForRecords(shell, "long");
  const second = await shell.run("run", "e.yaml", "--fresh");
  expect(second).toMatchObject({ status: 2, stderr: expect.stringContaining("Another llmbench run is using") });
  expect(listRecordFiles(shell)).toHaveLength(2);
});

test("damaged records, more repeats and --fresh each make just the runs that they must", async () => {
  const { url } = await mockServer();
  const text = (runs: number) => `${WORKLOAD}\nservers: [{ url: "${url}" }]\nconcurrency: 1\nruns: ${runs}`;
  const shell = experiment(text(2));
  const countRuns = async (...flags: string[]) =>
    (await shell.run("run", "e.yaml", ...flags)).stderr.match(/^\[/gm)?.length ?? 0;
  expect([await countRuns(), await countRuns()]).toEqual([2, 0]);
  truncateSync(listRecordFiles(shell)[0], 2000);
  expect(await countRuns()).toBe(1);
  writeFileSync(shell.path("e.yaml"), text(3));
  expect([await countRuns(), await countRuns("--fresh")]).toEqual([1, 3]);
});

test("a rate that builds a queue is not the best, though it is within the SLO", async () => {
  const { url } = await mockServer({ slots: 1, ttftMs: 50, gapMs: 10 });
  const shell = experiment(
    `${WORKLOAD}\nslo: ttft:1m\nservers: [{ url: "${url}" }]\nloads: [{ rate: 40, num-prompts: 60 }]`,
  );
  expect((await shell.run("run", "e.yaml", "--json", "r.json")).status).toBe(1);
  expect(shell.json("r.json").workloads[0].settings[0].misses.join()).toContain("queue");
});

test("secrets in a URL and a header reach no message or file, and a dry run writes nothing", async () => {
  const { url } = await mockServer();
  const secretUrl = `${url.replace("//", "//me:hunter-two@")}/tenant-0123456789/v1/?key=query-secret`;
  const shell = experiment('servers: [{ url: "${URL}", header: { X-Key: "${WORD}" } }]', {
    URL: secretUrl,
    WORD: "open-sesame",
  });
  const dry = await shell.run("run", "e.yaml", "--dry-run");
  expect([dry.status, readdirSync(shell.folder)]).toEqual([0, ["e.yaml"]]);
  const real = await shell.run("run", "e.yaml", "--json", "-", "--log-level", "debug");
  expect(JSON.parse(real.stdout).failures[0].reason).toContain("[hidden]");
  expect([dry, real].flatMap(Object.values).join()).not.toMatch(/hunter-two|0123456789|query-secret|sesame/);
});
