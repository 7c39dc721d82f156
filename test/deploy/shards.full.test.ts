import { execFile } from "node:child_process";
import { once } from "node:events";
import { readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { freePort } from "../../src/bench/run/port.ts";
import { BIN, Shell } from "../cli/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { daemon, manifests } from "./support.ts";

/** A container's arguments as the kubelet would give them, with `given` over its own environment. */
function argumentsOf({ spec }, given: Record<string, unknown>): string[] {
  const [{ command = [], args, env }] = spec.template.spec.containers;
  const values = { ...Object.fromEntries(env.map(({ name, value }) => [name, value])), ...given };
  return [...command, ...args].map((argument) => argument.replace(/\$\((\w+)\)/g, (_, name) => values[name]));
}

async function replica(deployment): Promise<string> {
  const args = argumentsOf(deployment, { CPUS: 1 }).filter((argument) => !/^--(host|port)=/.test(argument));
  const { child } = new Shell({ LLMBENCH_MODEL: tinyModel("llama3"), LLMBENCH_API_KEYS: "other,load" }).start([
    ...args,
    "--port=0",
  ]);
  const [line] = await once(child.stdout, "data");
  return new URL(line.match(/http:\S+/)[0]).host;
}

async function nginx(shell: Shell, replicas: string[]): Promise<string> {
  const address = `127.0.0.1:${await freePort()}`;
  const temporary = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"].map((name) => `${name}_temp_path ${name};`);
  writeFileSync(
    shell.path("nginx.conf"),
    `daemon off; master_process off; pid nginx.pid; events {}
     http {
       access_log off; ${temporary.join(" ")}
       upstream replicas { least_conn; ${replicas.map((host) => `server ${host};`).join(" ")} }
       server {
         listen ${address};
         location / { proxy_pass http://replicas; proxy_http_version 1.1; proxy_buffering off; }
       }
     }`,
  );
  daemon("/usr/sbin/nginx", ["-p", shell.folder, "-c", "nginx.conf", "-e", "error.log"]);
  await expect.poll(async () => (await fetch(`http://${address}/health`)).status, { timeout: 60_000 }).toBe(200);
  return `http://${address}`;
}

async function generated(host: string): Promise<number> {
  const page = await (await fetch(`http://${host}/metrics`)).text();
  return Number(/^\S*generation_tokens_total\S* (\d+)$/m.exec(page)[1]);
}

test("the Job's shards, against the Deployment's replicas behind nginx, merge into the whole run", async () => {
  const shell = new Shell();
  const [[deployment], [job]] = [manifests("serve.yaml"), manifests("load.yaml")];
  const replicas = await Promise.all([replica(deployment), replica(deployment)]);
  const { startupProbe, readinessProbe, livenessProbe } = deployment.spec.template.spec.containers[0];
  for (const { httpGet } of [startupProbe, readinessProbe, livenessProbe])
    expect((await fetch(`http://${replicas[0]}${httpGet.path}`)).status).toBe(200);

  symlinkSync(BIN, shell.path("llmbench"));
  const env = { ...process.env, LLMBENCH_API_KEY: "load", PATH: `${shell.folder}:${process.env.PATH}` };
  const load = { URL: await nginx(shell, replicas), CONCURRENCY: 8, REQUESTS: 42, START_AT: Date.now() + 8000 };
  const logs = await Promise.all(
    Array.from({ length: job.spec.completions }, async (_, SHARD) => {
      const [program, ...args] = argumentsOf(job, { ...env, ...load, SHARD }).map((argument) =>
        argument.replace("/dev/termination-log", shell.path(`termination-${SHARD}`)),
      );
      return (await promisify(execFile)(program, [...args, "--max-tokens=16"], { env })).stdout;
    }),
  );
  expect(readFileSync(shell.path("termination-0"), "utf8")).toContain("Verdict");

  const { child, ended } = shell.start(["report", "-", "--json", "merged.json"]);
  child.stdin.end(logs.join(""));
  const { status, stdout } = await ended;
  expect(status).toBe(0);
  expect(stdout).toMatch(/^Workload +[^\n]*: 42 requests[^\n]*\nShards +4 of 4$/m);
  const merged = shell.json("merged.json");
  expect(merged).toMatchObject({
    requests: { sent: 42, completed: 42 },
    tokens: { output: 42 * 16 },
    run: { planned: 42, concurrency: 8 },
  });
  // On a busy machine a shard may start late, but all have one clock.
  expect(JSON.stringify(merged.findings)).not.toMatch(/cut-off|missing-shard|behind shard|own clocks/);

  const records = logs.flatMap((log) => log.trimEnd().split("\n")).map((line) => JSON.parse(line));
  expect(records.map(({ index }) => index).sort((a, b) => a - b)).toEqual([...Array(42).keys()]);
  const startMs = Math.min(...records.map(({ run, dueMs }) => run.originMs + dueMs));
  const endMs = Math.max(...records.map(({ run, endMs }) => run.originMs + endMs));
  expect(startMs).toBeGreaterThan(load.START_AT - 1);
  expect(merged.durationS).toBeCloseTo((endMs - startMs) / 1000, 5);
  const waits = records.map(({ chunksMs, dueMs }) => chunksMs[0] - dueMs).sort((a, b) => a - b);
  expect(merged.ttftMs.p50).toBeCloseTo((waits[20] + waits[21]) / 2, 6);

  // Beside the load, each shard checked the server with one request.
  const served = await Promise.all(replicas.map(generated));
  expect(Math.min(...served)).toBeGreaterThan(4 * 16);
  expect(served[0] + served[1]).toBeGreaterThanOrEqual(42 * 16);
  expect(served[0] + served[1]).toBeLessThanOrEqual((42 + 4) * 16);
});
