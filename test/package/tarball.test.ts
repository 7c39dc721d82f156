import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readdirSync, rmSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { imagePath } from "../support/images.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { Stranger } from "./stranger.ts";
import { expectThroughput, expectTypedImport } from "./uses.ts";

const stranger = new Stranger();
afterAll(() => stranger.leave());

beforeAll(async () => {
  const { sources, home } = stranger;
  symlinkSync(packagePath("node_modules"), join(sources, "node_modules"));
  const printed = execFileSync("npm", ["pack", "--silent", "--pack-destination", home], { cwd: sources });
  rmSync(sources, { recursive: true });
  const tarball = join(home, String(printed).trim().split("\n").at(-1));
  // A user gets neither our lock file nor overrides. So light-my-request, which only Fastify imports, is a dependency
  // of ours, to hold it at the last release for Node 20.
  await stranger.run("npm", ["install", "--ignore-scripts", "--engine-strict", tarball]);
});

/** Gives the URLs that a server prints once it is ready. It lasts for the current test. */
async function urlsOf(running): Promise<string[]> {
  onTestFinished(async () => {
    running.child.kill();
    await running;
  });
  const [line] = await Promise.race([once(running.child.stdout, "data"), running]);
  return line.match(/\w+:\/\/\S+/g);
}

const withNoTools = (line: string) =>
  stranger.run(process.execPath, [stranger.bin, ...line.split(" ")], { PATH: stranger.project });

test("with no compiler, stress loads a server and draws its page, and throughput says what to install", async () => {
  const [url] = await urlsOf(withNoTools("mock --port 0 --ttft 1 --gap 1"));
  const { stdout } = await withNoTools(`stress --url ${url} -c 2 --max-tokens 4 --html run.html`);
  expect(stdout).toContain("4 completed, 0 failed");
  expect(stranger.read("run.html")).toMatch(/<style>.*\.verdict.*<script.*new uPlot/s);
  await expect(withNoTools("throughput random:in=8,out=4 ./model")).rejects.toMatchObject({
    code: 2,
    stderr: expect.stringContaining("No C++ compiler was found"),
  });
});

test("two first runs of throughput at once share one build", async () => {
  const logs = await Promise.all(["one", "two"].map((name) => expectThroughput(stranger, name)));
  const roles = logs.map((log) => [log.includes("Building the engine"), log.includes("Another process is building")]);
  expect(roles.sort()).toEqual([
    [false, true],
    [true, false],
  ]);
  expect(readdirSync(join(stranger.home, ".cache/llmbench"))).toEqual([
    expect.stringMatching(/\.so$/),
    expect.stringMatching(/\.so\.sha256$/),
  ]);
});

test("the library imports, with types", () => expectTypedImport(stranger));

test("what is loaded only on use is there: grammars, images and Parquet", async () => {
  stranger.copy(tinyModel("idefics3"), "vision");
  stranger.copy(packagePath("test/fixtures/records.parquet"), "records.parquet");
  // The Parquet file names this image.
  stranger.copy(imagePath("rgb.png"), "y.png");
  const { stdout } = await stranger.llmbench('generate ./vision Hi --image y.png --json-schema {"const":7}');
  expect(stdout).toBe("7\n");
  expect((await stranger.llmbench("dataset records.parquet")).stdout).toMatch(/Usable +2/);
});

test("serve answers over HTTP, and over Triton's and MII's gRPC", async () => {
  const [http, grpc] = await urlsOf(stranger.llmbench("serve ./model --port 0 --grpc-port 0 --threads 1"));
  for (const server of [http, `${grpc} --protocol triton`, `${grpc} --protocol mii`]) {
    const { stdout } = await stranger.llmbench(`stress --url ${server} -c 1 --prompt Hello --max-tokens 4`);
    expect(stdout).toContain("2 completed, 0 failed");
  }
});
