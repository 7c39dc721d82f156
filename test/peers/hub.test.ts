import { join } from "node:path";
import { afterEach, expect, test, vi } from "vitest";
import { openModel } from "../../src/engine/models/open.ts";
import { scratchFolder } from "../bench/support.ts";
import { COMMIT, MODEL_ID, startMockHub } from "../engine/models/mock-hub.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { runPeer } from "./run.ts";

const REVISION = "refs/pr/1";

afterEach(() => {
  vi.unstubAllEnvs();
});

async function setUp() {
  const hub = await startMockHub(tinyModel("mistral"));
  hub.refs = { [REVISION]: { commit: COMMIT, files: {} } };
  const home = scratchFolder();
  const env = { HF_ENDPOINT: hub.url, HF_HOME: home, HF_HUB_CACHE: home, HF_HUB_OFFLINE: "0", no_proxy: "*" };
  for (const [name, value] of Object.entries(env)) vi.stubEnv(name, value);
  return {
    hub,
    env: { ...env, HF_HUB_DISABLE_UPDATE_CHECK: "1" },
    snapshot: join(home, "models--tests--tiny/snapshots", COMMIT),
  };
}

test.each([
  ["hub", 0],
  ["hub-0", 1],
] as const)("a cache that %s's hf download filled opens while the hub refuses everything", async (peer, requests) => {
  const { hub, env } = await setUp();
  await runPeer(peer, "hf", ["download", MODEL_ID, "--revision", REVISION], { env });
  hub.intercept = (_, response) => Boolean(response.writeHead(403).end());
  hub.requests.length = 0;
  const onNotice = vi.fn();
  const model = await openModel(MODEL_ID, { revision: REVISION, onNotice });
  expect(await model.fetchCheckpoint()).toHaveProperty("sources");
  expect(hub.requests).toHaveLength(requests);
  expect(onNotice).toHaveBeenCalledTimes(requests);
});

test("hf download fetches no file that llmbench has cached", async () => {
  const { hub, env, snapshot } = await setUp();
  await (await openModel(MODEL_ID, { revision: REVISION })).fetchCheckpoint();
  hub.requests.length = 0;
  expect(await runPeer("hub", "hf", ["download", MODEL_ID, "--revision", REVISION], { env })).toContain(snapshot);
  expect(hub.requests.filter(({ method, url }) => method === "GET" && url?.includes("/resolve/"))).toEqual([]);
});
