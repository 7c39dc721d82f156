import { execFileSync } from "node:child_process";
import { existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { expect, test, vi } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { startMockProxy } from "../support/proxy-server.ts";
import { FILES, listeningMock } from "./stress-support.ts";
import { Shell } from "./support.ts";

const HUMAN_EVAL = packagePath("../shared/data/traffic/human-eval.jsonl.gz");

test("both sides of a comparison send what came on stdin, and its copy is removed", async () => {
  const [one, other] = [await listeningMock(), await listeningMock()];
  const TMPDIR = scratchFolder();
  const flags = ["--dataset", "-", "--repeat", "--max-tokens", "4", "-n", "8", "--runs", "3"];
  const { child, ended } = new Shell({ TMPDIR }).start(["compare", one.url, other.url, ...flags]);
  child.stdin.end('{"prompt": "From the pipe"}\n');
  const { stderr } = await ended;
  for (const mock of [one, other]) expect(mock.prompts().at(-1), stderr).toContain("From the pipe");
  expect(readdirSync(TMPDIR)).toEqual([]);
});

test.each([
  ["-", "SIGINT"],
  ["-", "SIGHUP"],
  ["pipe", "SIGINT"],
  ["pipe", "SIGTERM"],
] as const)("waiting on %s, %s ends the command and removes its files", async (dataset, signal) => {
  const TMPDIR = scratchFolder();
  const shell = new Shell({ TMPDIR });
  execFileSync("mkfifo", [shell.path("pipe")]);
  const { child, ended } = shell.start(["dataset", dataset]);
  await vi.waitFor(() => expect(readdirSync(TMPDIR)).toHaveLength(1), 60_000);
  child.kill(signal);
  expect((await ended).status).toBe(signal === "SIGHUP" ? null : 130);
  expect(readdirSync(TMPDIR)).toEqual([]);
});

test("a Parquet page whose damage makes it billions of values long is refused", async () => {
  const shell = new Shell();
  writeFileSync(shell.path("a.parquet"), readFileSync(packagePath("test/fixtures/records.parquet")).fill(0xff, 62, 63));
  const refused = { status: 2, stderr: expect.stringContaining("a page is damaged") };
  expect(await shell.run("dataset", "a.parquet")).toMatchObject(refused);
});

test("HumanEval is read from its gzip file", async ({ skip }) => {
  skip(!existsSync(HUMAN_EVAL), `${HUMAN_EVAL} is not here`);
  expect((await new Shell().run("dataset", HUMAN_EVAL)).stdout).toMatch(/Usable +164\n/);
});

test("a run through a proxy says so, scrapes its metrics there, and saves no password", async () => {
  const mock = await listeningMock();
  const options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -";
  const pem = execFileSync("openssl", [...options.split(" "), "-addext", "subjectAltName=IP:127.0.0.1"], {
    stdio: "pipe",
  });
  const proxy = await startMockProxy(mock, "me:hunter2", pem);
  const shell = new Shell({
    http_proxy: `https://me:hunter2@${proxy.address}`,
    no_proxy: "",
    NODE_EXTRA_CA_CERTS: "ca.pem",
  });
  writeFileSync(shell.path("ca.pem"), pem);
  const flags = ["-n", "6", "--max-tokens", "4", "--metrics-url", `${mock.url}/metrics`];
  const { stdout, stderr } = await shell.run("stress", "--url", mock.url, ...flags, ...FILES);
  expect(stdout, stderr).toContain(`https://${proxy.address} (from http_proxy), which is inside every latency`);
  expect(shell.json("run.json").settings.proxy).toBe(`https://${proxy.address}`);
  expect(proxy.requests.filter(({ method }) => method === "POST")).toHaveLength(mock.asked.length);
  expect(proxy.requests.map(({ url }) => url)).toContain(`${mock.url}/metrics`);
  const saved = ["run.json", "run.jsonl"].map((name) => readFileSync(shell.path(name), "utf8"));
  expect([stdout, stderr, ...saved].join()).not.toMatch(new RegExp(`hunter2|${btoa("me:hunter2").slice(0, 12)}`));
});
