import { existsSync, readFileSync } from "node:fs";
import { expect, test } from "vitest";
import { packagePath } from "../../src/paths.ts";
import { manifests } from "./support.ts";

test("the image has every file that the package ships", () => {
  const copies = readFileSync(packagePath("deploy/Dockerfile"), "utf8").matchAll(/^COPY (?!--)(.+) \S+$/gm);
  const copied = [...copies].flatMap(([, sources]) => sources.split(" "));
  expect(copied.filter((path) => !existsSync(packagePath(path)))).toEqual([]);
  const shipped = JSON.parse(readFileSync(packagePath("package.json"), "utf8")).files;
  expect(shipped.filter((path) => !/^(!|dist)/.test(path) && !copied.includes(path.split("/")[0]))).toEqual([]);
});

test("the Job runs all its shards at once, against the Service, which selects the replicas", () => {
  const [[deployment, service], [job]] = [manifests("serve.yaml"), manifests("load.yaml")];
  const env = Object.fromEntries(job.spec.template.spec.containers[0].env.map(({ name, value }) => [name, value]));
  expect([job.spec.completions, job.spec.parallelism]).toEqual([Number(env.SHARDS), Number(env.SHARDS)]);
  expect(env.URL).toBe(new URL(`http://${service.metadata.name}:${service.spec.ports[0].port}`).origin);
  expect(service.spec.selector).toEqual(deployment.spec.template.metadata.labels);
  const [{ args, ports }] = deployment.spec.template.spec.containers;
  expect(args).toContain(`--port=${ports.find(({ name }) => name === service.spec.ports[0].targetPort).containerPort}`);
});

test("the server and the Job take their keys from the Secret that the manual creates", () => {
  const manual = readFileSync(packagePath("docs/load-testing.md"), "utf8");
  for (const [file, variable] of [
    ["serve.yaml", "LLMBENCH_API_KEYS"],
    ["load.yaml", "LLMBENCH_API_KEY"],
  ]) {
    const [{ env }] = manifests(file)[0].spec.template.spec.containers;
    const { name, key, optional } = env.find(({ name }) => name === variable).valueFrom.secretKeyRef;
    expect(optional).toBeUndefined();
    expect(manual).toMatch(new RegExp(`create secret generic ${name} .*--from-literal=${key}=`));
  }
});
