import { execFile } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, readlinkSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import type { ServerResponse } from "node:http";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { afterEach, expect, test, vi } from "vitest";
import { openModel } from "../../../src/engine/models/open.ts";
import { packagePath } from "../../../src/paths.ts";
import type { Progress } from "../../../src/progress.ts";
import { scratchFolder } from "../../bench/support.ts";
import { type TinyModelName, tinyModel } from "../../support/tiny-model.ts";
import { blobName, COMMIT, MODEL_ID, type MockHub, startMockHub } from "./mock-hub.ts";
import { refusal } from "./scratch.ts";

const WEIGHTS = "model.safetensors";

afterEach(() => {
  vi.unstubAllEnvs();
});

/** A mock hub, an empty cache, and an environment that knows of nothing else. */
async function setUp(name: TinyModelName = "llama3") {
  const hub = await startMockHub(tinyModel(name));
  const home = scratchFolder();
  for (const variable of Object.keys(process.env)) if (variable.startsWith("HF_")) vi.stubEnv(variable, undefined);
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", hub.url);
  const root = join(home, "hub", "models--tests--tiny");
  const weights = hub.files.get(WEIGHTS) ?? Buffer.alloc(0);
  const blob = join(root, "blobs", blobName(WEIGHTS, weights));
  return { hub, home, root, snapshot: join(root, "snapshots", COMMIT), weights, blob };
}

const weightRequests = (hub: MockHub) => hub.requests.filter(({ url }) => url?.endsWith(".safetensors"));
const download = async () => (await openModel(MODEL_ID)).fetchCheckpoint();

function answerWeights(hub: MockHub, respond: (response: ServerResponse) => void): void {
  hub.intercept = ({ url }, response) => {
    if (!url?.endsWith(WEIGHTS)) return false;
    respond(response);
    return true;
  };
}

test("files land in the standard cache, and the weights only when asked for", async () => {
  const { hub, root, snapshot } = await setUp("mistral");
  const reports: Progress[] = [];
  const model = await openModel(MODEL_ID, { onProgress: (report) => reports.push(report) });
  expect(model.tokenizerFolder).toBe(snapshot);
  expect(weightRequests(hub)).toEqual([]);

  reports.length = 0;
  expect(await model.fetchCheckpoint()).toMatchObject({ sources: expect.any(Array), format: "bf16" });
  expect(readFileSync(join(root, "refs", "main"), "utf8")).toBe(COMMIT);
  let total = 0;
  for (const [file, bytes] of hub.files) {
    expect(readlinkSync(join(snapshot, file))).toBe(`../../blobs/${blobName(file, bytes)}`);
    expect(readFileSync(join(snapshot, file)).equals(bytes)).toBe(true);
    if (file.endsWith(".safetensors")) total += bytes.length;
  }
  const counts = reports.map(({ done }) => done);
  expect(counts).toEqual(counts.toSorted((a, b) => a - b));
  expect(reports.filter(({ finished }) => finished)).toMatchObject([{ done: total, total, unit: "bytes" }]);
});

test.each(["llama3", "mistral"] as const)("%s, once cached, opens with no request", async (name) => {
  const { hub } = await setUp(name);
  const first = await download();
  hub.requests.length = 0;
  expect(await download()).toEqual(first);
  expect(hub.requests).toEqual([]);
});

test("offline, the cache is all there is", async () => {
  const { hub, root } = await setUp();
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  expect(await refusal(download())).toContain("Unset HF_HUB_OFFLINE");
  expect(hub.requests).toEqual([]);

  vi.stubEnv("HF_HUB_OFFLINE", "0");
  await download();
  // As in a cache that another client filled.
  rmSync(join(root, ".no_exist"), { recursive: true });
  vi.stubEnv("HF_HUB_OFFLINE", "true");
  hub.requests.length = 0;
  expect(await download()).toHaveProperty("sources");
  expect(hub.requests).toEqual([]);
});

test("HF_HUB_CACHE moves the cache, and one that cannot be written is named", async () => {
  await setUp();
  const cache = scratchFolder();
  vi.stubEnv("HF_HUB_CACHE", cache);
  expect((await openModel(MODEL_ID)).tokenizerFolder).toContain(cache);
  writeFileSync(join(cache, "file"), "");
  vi.stubEnv("HF_HUB_CACHE", join(cache, "file"));
  expect(await refusal(openModel(MODEL_ID))).toContain("Cannot use the model cache");
});

test("what cannot run is refused before any weights are fetched", async () => {
  const { hub, home, weights } = await setUp();
  const config = hub.files.get("config.json") ?? Buffer.alloc(0);
  const repositories: [Record<string, Buffer>, string][] = [
    [{ "config.json": Buffer.from('{"model_type": "mamba"}'), [WEIGHTS]: weights }, "mamba"],
    [{ "tiny.Q4_0.gguf": weights }, "only GGUF"],
    [{ "config.json": config, "pytorch_model.bin": weights }, "only PyTorch"],
    [{ "config.json": config, [WEIGHTS]: weights }, "no tokenizer.json"],
  ];
  for (const [files, words] of repositories) {
    rmSync(join(home, "hub"), { recursive: true, force: true });
    hub.files = new Map(Object.entries(files));
    expect(await refusal(download())).toContain(words);
  }
  expect(hub.requests.filter(({ url }) => /resolve.*\.(safetensors|gguf|bin)$/.test(String(url)))).toEqual([]);
});

test("a missing model is told from a gated one, which a token opens", async () => {
  const { hub, home } = await setUp();
  expect(await refusal(openModel("tests/absent"))).toContain("Check the spelling; for a private model");
  hub.intercept = ({ url, headers }, response) =>
    Boolean(url?.includes("/resolve/") && headers.authorization !== "Bearer right" && response.writeHead(403).end());
  expect(await refusal(download())).toContain(`${MODEL_ID} is gated. Accept its terms at ${hub.url}/${MODEL_ID}`);

  writeFileSync(join(home, "token"), "right\n");
  vi.stubEnv("HF_TOKEN", "wrong");
  expect(await refusal(download())).toContain("is gated");
  vi.stubEnv("HF_TOKEN", undefined);
  expect(await download()).toHaveProperty("sources");
});

test("the token does not follow a redirect to another server", async () => {
  const { hub } = await setUp();
  const storage = await startMockHub(tinyModel("llama3"));
  vi.stubEnv("HF_TOKEN", "secret");
  const location = `${storage.url}/${MODEL_ID}/resolve/${COMMIT}/${WEIGHTS}`;
  answerWeights(hub, (response) => response.writeHead(302, { location }).end());
  await download();
  expect(storage.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);
});

test("a hub that never answers is given up on", async () => {
  const { hub } = await setUp();
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.1");
  hub.intercept = () => true;
  expect(await refusal(download())).toContain("no data for 0.1 s");
});

test("a download that falls silent leaves nothing that looks whole", async () => {
  const { hub, snapshot, weights, blob } = await setUp();
  const model = await openModel(MODEL_ID);
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.2");
  answerWeights(hub, (response) => response.write(weights.subarray(0, 1000)));
  expect(await refusal(model.fetchCheckpoint())).toContain("no data for 0.2 s");
  expect([blob, join(snapshot, WEIGHTS)].filter(existsSync)).toEqual([]);
});

test.each([true, false])("a dead process's download is finished (the server resumes: %s)", async (resumes) => {
  const { hub, weights, blob } = await setUp();
  const model = await openModel(MODEL_ID);
  const partial = `${blob}.llmbench.incomplete`;
  writeFileSync(partial, weights.subarray(0, 1000));
  mkdirSync(`${partial}.lock`);
  utimesSync(`${partial}.lock`, 0, 0);
  if (!resumes) answerWeights(hub, (response) => response.end(weights));
  await model.fetchCheckpoint();
  expect(weightRequests(hub).map(({ headers }) => headers.range)).toEqual(["bytes=1000-"]);
  expect(readFileSync(blob).equals(weights)).toBe(true);
});

test("wrong bytes are thrown away", async () => {
  const { hub, weights, blob } = await setUp();
  answerWeights(hub, (response) => response.end(Buffer.alloc(weights.length)));
  expect(await refusal(download())).toContain("arrived damaged");
  expect(existsSync(blob)).toBe(false);
  hub.intercept = undefined;
  expect(await download()).toHaveProperty("sources");
});

test("processes that start together download the weights once", async () => {
  const { hub, weights, blob } = await setUp();
  answerWeights(hub, (response) => setTimeout(() => response.end(weights), 300));
  const script = `
    const { openModel } = await import("${pathToFileURL(packagePath("dist/engine/models/open.js"))}");
    console.log((await (await openModel("${MODEL_ID}")).fetchCheckpoint()).format);`;
  const run = () => promisify(execFile)(process.execPath, ["--input-type=module", "-e", script]);
  expect((await Promise.all([run(), run(), run()])).map(({ stdout }) => stdout)).toEqual(Array(3).fill("bf16\n"));
  expect(weightRequests(hub)).toHaveLength(1);
  expect(readFileSync(blob).equals(weights)).toBe(true);
});
