import { execFile, execFileSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync, readlinkSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import type { ServerResponse } from "node:http";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { promisify } from "node:util";
import { afterEach, expect, test, vi } from "vitest";
import { freePort } from "../../../src/bench/run/port.ts";
import { openModel } from "../../../src/engine/models/open.ts";
import { pipeline } from "../../../src/engine/pipeline.ts";
import { packagePath } from "../../../src/paths.ts";
import type { Progress } from "../../../src/progress.ts";
import { scratchFolder } from "../../bench/support.ts";
import { startMockProxy } from "../../support/proxy-server.ts";
import { type TinyModelName, tinyModel } from "../../support/tiny-model.ts";
import { blobName, COMMIT, MODEL_ID, type MockHub, startMockHub } from "./mock-hub.ts";
import { refusal } from "./scratch.ts";

const WEIGHTS = "model.safetensors";

/** The waits before retries, in seconds, which are recorded and skipped. Shorter ones poll a lock. */
const waits = vi.hoisted((): number[] => []);
vi.mock("node:timers/promises", async (original) => {
  const timers = await original<typeof import("node:timers/promises")>();
  return { ...timers, setTimeout: async (ms: number) => (ms < 1000 ? timers.setTimeout(ms) : waits.push(ms / 1000)) };
});
let notices: string[] = [];
const onNotice = (text: string) => notices.push(text);

afterEach(() => {
  waits.length = 0;
  notices = [];
  vi.unstubAllEnvs();
});

/** A mock hub, an empty cache, and an environment that knows of nothing else. */
async function setUp(name: TinyModelName = "llama3", pem?: Buffer) {
  const hub = await startMockHub(tinyModel(name), pem);
  const home = scratchFolder();
  for (const variable of Object.keys(process.env)) {
    if (/^(HF_|HUGGING|TRANSFORMERS_)|_proxy$/i.test(variable)) vi.stubEnv(variable, undefined);
  }
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", hub.url);
  const root = join(home, "hub", "models--tests--tiny");
  const weights = hub.files.get(WEIGHTS) ?? Buffer.alloc(0);
  const blob = join(root, "blobs", blobName(WEIGHTS, weights));
  return { hub, home, root, snapshot: join(root, "snapshots", COMMIT), weights, blob };
}

const weightRequests = (hub: MockHub) => hub.requests.filter(({ url }) => url?.endsWith(".safetensors"));
const download = async () => (await openModel(MODEL_ID, { onNotice })).fetchCheckpoint();

function downloadInProcess(env = {}) {
  const script = `
    const { openModel } = await import("${pathToFileURL(packagePath("dist/engine/models/open.js"))}");
    console.log((await (await openModel("${MODEL_ID}")).fetchCheckpoint()).format);`;
  const args = ["--input-type=module", "-e", script];
  return promisify(execFile)(process.execPath, args, { env: { ...process.env, ...env } });
}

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
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.05");
  hub.intercept = () => true;
  expect(await refusal(download())).toContain("no data for 0.05 s");
  expect(waits).toEqual([1, 2, 4, 8, 8]);
});

test("a download that falls silent leaves nothing that looks whole", async () => {
  const { hub, snapshot, weights, blob } = await setUp();
  const model = await openModel(MODEL_ID, { onNotice });
  vi.stubEnv("HF_HUB_DOWNLOAD_TIMEOUT", "0.05");
  answerWeights(hub, (response) => response.write(weights.subarray(0, 1000)));
  expect(await refusal(model.fetchCheckpoint())).toContain("no data for 0.05 s");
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

test("a damaged blob is downloaded again once its link is deleted", async () => {
  const { snapshot, blob, weights } = await setUp();
  await download();
  writeFileSync(blob, weights.subarray(0, 20_000));
  expect(await refusal(download())).toContain("Download it again");
  rmSync(join(snapshot, WEIGHTS));
  await download();
  expect(readFileSync(blob).equals(weights)).toBe(true);
});

test("processes that start together download the weights once", async () => {
  const { hub, weights, blob } = await setUp();
  answerWeights(hub, (response) => setTimeout(() => response.end(weights), 300));
  const runs = await Promise.all([downloadInProcess(), downloadInProcess(), downloadInProcess()]);
  expect(runs.map(({ stdout }) => stdout)).toEqual(Array(3).fill("bf16\n"));
  expect(weightRequests(hub)).toHaveLength(1);
  expect(readFileSync(blob).equals(weights)).toBe(true);
});

test("a gated model whose listing masks its hashes is called gated, and the token is found as Python finds it", async () => {
  const { hub, home } = await setUp();
  hub.gateToken = "right";
  expect(await refusal(download())).toContain(`${MODEL_ID} is gated.`);

  writeFileSync(join(home, "token"), "wrong");
  vi.stubEnv("HUGGING_FACE_HUB_TOKEN", "right");
  vi.stubEnv("HF_TOKEN", "wrong");
  expect(await refusal(download())).toContain("is gated");

  vi.stubEnv("HF_TOKEN", "right");
  vi.stubEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1");
  hub.requests.length = 0;
  expect(await refusal(download())).toContain("then unset HF_HUB_DISABLE_IMPLICIT_TOKEN");
  expect(hub.requests.map(({ headers }) => headers.authorization)).toEqual([undefined]);

  vi.stubEnv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "0");
  vi.stubEnv("HF_TOKEN", "");
  expect(await download()).toHaveProperty("sources");
});

test("a revision is a branch, a tag or a commit, and each is cached on its own", async () => {
  const { hub, root, snapshot } = await setUp();
  const commit = "ab".repeat(20);
  hub.refs = { "refs/pr/1": { commit, files: { "generation_config.json": Buffer.from('{"eos_token_id": 77}') } } };
  const pinned = await openModel(MODEL_ID, { revision: commit, tokenizer: MODEL_ID });
  expect(pinned).toMatchObject({ tokenizerFolder: join(root, "snapshots", commit) });
  expect(pinned.eosTokenIds).toContain(77);
  expect(existsSync(join(root, "refs"))).toBe(false);
  await openModel(MODEL_ID, { revision: "refs/pr/1", tokenizer: tinyModel("llama3") });
  expect(readFileSync(join(root, "refs/refs/pr/1"), "utf8")).toBe(commit);
  expect(await refusal(openModel(MODEL_ID, { revision: "v2" }))).toContain('has no revision "v2". Give --revision');
  expect((await openModel(MODEL_ID)).tokenizerFolder).toBe(snapshot);

  vi.stubEnv("TRANSFORMERS_OFFLINE", "1");
  for (const revision of [commit, "refs/pr/1"]) {
    expect((await openModel(MODEL_ID, { revision, dummyWeights: true })).eosTokenIds).toContain(77);
  }
  expect(await refusal(openModel(MODEL_ID, { revision: "v2" }))).toMatch(/"v2" cached .* TRANSFORMERS_OFFLINE/);
});

test("a revision is refused for a folder, or if it could not be a Git ref", async () => {
  const { hub } = await setUp();
  expect(await refusal(pipeline(tinyModel("llama3"), { revision: "v1" }))).toContain("(--revision) is for a hub id");
  for (const revision of ["", "../x", "/x", "a//b", "a/", "a b", "a\0"]) {
    expect(await refusal(pipeline(MODEL_ID, { revision }))).toContain("a branch, a tag or a commit");
  }
  expect(hub.requests).toEqual([]);
});

test("a chat template in a subfolder is fetched", async () => {
  const { hub, snapshot } = await setUp();
  hub.files.set("additional_chat_templates/tool_use.jinja", Buffer.from("tools"));
  await openModel(MODEL_ID);
  expect(readFileSync(join(snapshot, "additional_chat_templates/tool_use.jinja"), "utf8")).toBe("tools");
});

test.each([
  ["a dropped connection", (response) => response.destroy(), 1],
  ["a 503", (response) => response.writeHead(503).end(), 1],
  ["a 429 with Retry-After", (response) => response.writeHead(429, { "retry-after": "7" }).end(), 8],
  ["a 429 with RateLimit", (response) => response.writeHead(429, { ratelimit: '"api";r=0;t=55' }).end(), 56],
  ["a body that is cut off", (response) => response.write(" ", () => response.destroy()), undefined],
] satisfies [string, (response: ServerResponse) => unknown, unknown][])(
  "every request is retried after %s",
  async (_, fail, seconds) => {
    const { hub } = await setUp();
    const seen = new Set();
    hub.intercept = ({ url }, response) => {
      if (seen.has(url) || (!seconds && url?.includes("/resolve/"))) return false;
      seen.add(url);
      fail(response);
      return true;
    };
    expect(await download()).toHaveProperty("sources");
    expect(waits).toEqual(Array(seen.size).fill(seconds ?? 1));
    expect(notices).toEqual(waits.map((wait) => expect.stringContaining(`Retrying in ${wait} s`)));
  },
);

test("retries end after five, or at once if the wait is too long or the status is final", async () => {
  const { hub } = await setUp();
  hub.intercept = (_, response) => Boolean(response.writeHead(429, { "retry-after": "3599" }).end());
  expect(await refusal(download())).toContain(`HTTP 429 for ${MODEL_ID}. Try again in 3600 s, or set HF_TOKEN`);
  hub.intercept = (_, response) => Boolean(response.writeHead(400).end());
  expect(await refusal(download())).toContain("HTTP 400");
  expect(waits).toEqual([]);
  hub.intercept = (_, response) => Boolean(response.writeHead(502).end());
  expect(await refusal(download())).toContain("HTTP 502");
  expect(waits).toEqual([1, 2, 4, 8, 8]);
});

test("a download survives any number of drops while it gets further", async () => {
  const { hub, weights, blob } = await setUp();
  const step = Math.ceil(weights.length / 9);
  answerWeights(hub, (response) => {
    const start = Number(/\d+/.exec(response.req.headers.range ?? "0"));
    response.writeHead(start > 0 ? 206 : 200).end(weights.subarray(start, start + step));
  });
  await download();
  expect(waits).toEqual(Array(8).fill(1));
  expect(readFileSync(blob).equals(weights)).toBe(true);
});

test("a signal ends a request that is waiting for the hub", async () => {
  const { hub } = await setUp();
  const controller = new AbortController();
  hub.intercept = () => {
    controller.abort(new Error("enough"));
    return true;
  };
  await expect(openModel(MODEL_ID, { signal: controller.signal })).rejects.toThrow(/^enough$/);
  expect(waits).toEqual([]);
});

test("a cache that hf download filled opens with no network", async () => {
  const { hub, root, snapshot } = await setUp("mistral");
  const first = await download();
  const proxy = `127.0.0.1:${await freePort()}`;
  vi.stubEnv("HTTP_PROXY", proxy);
  // Older versions leave neither markers for absent files nor a listing.
  rmSync(join(root, ".no_exist"), { recursive: true });
  expect(await download()).toEqual(first);
  expect(notices).toEqual([expect.stringMatching(/^Using only the files .* ECONNREFUSED/)]);
  expect(existsSync(join(root, ".no_exist"))).toBe(false);

  mkdirSync(join(root, "trees"));
  const files = Object.fromEntries([...hub.files.keys()].map((name) => [name, {}]));
  writeFileSync(join(root, "trees", `${COMMIT}.json`), JSON.stringify({ format_version: 1, files }));
  expect(await download()).toEqual(first);
  expect(notices).toHaveLength(1);
  // The listing shows that this cache is incomplete.
  rmSync(join(snapshot, "tokenizer_config.json"));
  expect(await refusal(download())).toContain(`ECONNREFUSED ${proxy} (the proxy is ${proxy}`);
  expect(waits).toEqual([]);
});

test.each([
  [{ HTTP_PROXY: "http://PROXY" }, true],
  [{ http_proxy: "PROXY" }, true],
  [{ ALL_PROXY: "http://PROXY" }, true],
  [{ HTTPS_PROXY: "http://PROXY" }, false],
  [{ HTTP_PROXY: "http://PROXY", NO_PROXY: "example.com, 127.0.0.1" }, false],
  [{ HTTP_PROXY: "http://PROXY", no_proxy: "*" }, false],
  [{ ALL_PROXY: "socks5h://PROXY", NO_PROXY: "127.0.0.1" }, false],
])("with %j, a plain hub is reached through the proxy: %s", async (variables, isProxied) => {
  const { hub } = await setUp();
  const proxy = await startMockProxy(hub);
  for (const [name, value] of Object.entries(variables)) vi.stubEnv(name, value.replace("PROXY", proxy.address));
  await download();
  expect(proxy.requests).toHaveLength(isProxied ? hub.requests.length : 0);
});

test("HTTPS_PROXY tunnels every request, sees no token, and its password is in no message", async () => {
  const options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -";
  const pem = execFileSync("openssl", [...options.split(" "), "-addext", "subjectAltName=IP:127.0.0.1"], {
    stdio: "pipe",
  });
  const { hub, home } = await setUp("llama3", pem);
  const proxy = await startMockProxy(hub, "me:p@ss");
  for (const [url, words] of [
    [`http://me:hunter2@${proxy.address}`, "(407)"],
    [`ftp://me:hunter2@${proxy.address}`, "HTTPS_PROXY must be"],
  ]) {
    vi.stubEnv("HTTPS_PROXY", url);
    const message = await refusal(download());
    expect(message).toContain(words);
    expect(message).not.toContain("hunter2");
  }

  proxy.requests.length = 0;
  writeFileSync(join(home, "ca.pem"), pem);
  vi.stubEnv("HTTPS_PROXY", `http://me:p%40ss@${proxy.address}`);
  hub.gateToken = "secret";
  const { stdout } = await downloadInProcess({ NODE_EXTRA_CA_CERTS: join(home, "ca.pem"), HF_TOKEN: "secret" });
  expect(stdout).toBe("bf16\n");
  expect(proxy.requests.map(({ method, headers }) => [method, headers.authorization])).toEqual(
    hub.requests.map(() => ["CONNECT", undefined]),
  );
});
