import { execFile } from "node:child_process";
import { generateKeyPairSync, randomUUID } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test } from "vitest";
import { freePort } from "../../src/bench/run/port.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { daemon } from "../deploy/support.ts";
import { peerProgram } from "./install.ts";

/** A real API server with no nodes, and `kubectl` for it. */
async function controlPlane() {
  const folder = scratchFolder();
  const path = (name: string) => join(folder, name);
  const [etcd, etcdPeer, port] = [await freePort(), await freePort(), await freePort()];
  const token = randomUUID();
  const { privateKey } = generateKeyPairSync("rsa", { modulusLength: 2048 });
  writeFileSync(path("key.pem"), privateKey.export({ type: "pkcs1", format: "pem" }));
  writeFileSync(path("tokens.csv"), `${token},test,test,system:masters\n`);
  writeFileSync(path("kubeconfig"), "");
  daemon(await peerProgram("kubernetes", "etcd"), [
    `--data-dir=${path("etcd")}`,
    `--listen-client-urls=http://127.0.0.1:${etcd}`,
    `--advertise-client-urls=http://127.0.0.1:${etcd}`,
    `--listen-peer-urls=http://127.0.0.1:${etcdPeer}`,
  ]);
  daemon(await peerProgram("kubernetes", "kube-apiserver"), [
    `--etcd-servers=http://127.0.0.1:${etcd}`,
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    "--endpoint-reconciler-type=none",
    `--secure-port=${port}`,
    `--cert-dir=${folder}`,
    `--token-auth-file=${path("tokens.csv")}`,
    `--service-account-key-file=${path("key.pem")}`,
    `--service-account-signing-key-file=${path("key.pem")}`,
    "--service-account-issuer=test",
    "--service-cluster-ip-range=10.0.0.0/24",
  ]);

  const program = await peerProgram("kubernetes", "kubectl");
  const access = [`--server=https://127.0.0.1:${port}`, `--token=${token}`, "--insecure-skip-tls-verify"];
  const own = [`--kubeconfig=${path("kubeconfig")}`, `--cache-dir=${path("cache")}`, "--warnings-as-errors"];
  const kubectl = async (args: string, input = "") => {
    const running = promisify(execFile)(program, [...access, ...own, ...args.split(" ")], { cwd: packagePath() });
    running.child.stdin.on("error", () => {}).end(input);
    return (await running).stdout;
  };
  await expect.poll(() => kubectl("get namespace default"), { timeout: 300_000, interval: 1000 }).toContain("Active");
  return kubectl;
}

test("Kubernetes takes the manifests, under its strictest validation and pod security", async () => {
  const kubectl = await controlPlane();
  await kubectl("label namespace default pod-security.kubernetes.io/warn=restricted");
  expect(await kubectl("apply --validate=strict -f deploy/serve.yaml")).toMatch(
    /deployment.* created\nservice.* created/,
  );
  const job = await kubectl("set env --local -f deploy/load.yaml -o yaml START_AT=1900000000");
  expect(await kubectl("create --validate=strict -f -", job)).toBe("job.batch/llmbench-load created\n");
  const { spec } = JSON.parse(await kubectl("get job llmbench-load -o json"));
  expect(spec).toMatchObject({ completionMode: "Indexed", backoffLimitPerIndex: 0 });
  expect(spec.template.spec.containers[0].env).toContainEqual({ name: "START_AT", value: "1900000000" });

  // `set env` would drop a misspelt field, so the file is checked as it stands too.
  const source = readFileSync(packagePath("deploy/load.yaml"), "utf8").replace(
    "  name: llmbench-load",
    "  name: other",
  );
  const check = (text: string) => kubectl("create --validate=strict --dry-run=server -f -", text);
  expect(await check(source)).toContain("created");
  await expect(check(source.replace("parallelism", "paralelism"))).rejects.toThrow("unknown field");
  await expect(check(source.replace("runAsNonRoot: true", ""))).rejects.toThrow("PodSecurity");
});
