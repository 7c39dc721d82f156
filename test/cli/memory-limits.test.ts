import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterEach, describe, expect, test, vi } from "vitest";
import { availableMemory, parseVmStat } from "../../src/system-memory.ts";
import { scratchFolder } from "../bench/support.ts";
import { modelFixture } from "../support/tiny-model.ts";
import { listeningMock } from "./stress-support.ts";
import { Shell } from "./support.ts";

afterEach(() => vi.restoreAllMocks());

test("a container's limit counts, less what the process already uses", () => {
  vi.spyOn(process, "constrainedMemory").mockReturnValue(300e6);
  vi.spyOn(process.memoryUsage, "rss").mockReturnValue(200e6);
  expect(availableMemory()).toBe(100e6);
});

test("on macOS, inactive and speculative pages count as available", () => {
  const counts = { free: 4000, active: 900_000, inactive: 590_000, speculative: 6000, "wired down": 150_000 };
  const lines = Object.entries(counts).map(([name, count]) => `Pages ${name}:${String(count).padStart(30)}.`);
  const output = ["Mach Virtual Memory Statistics: (page size of 16384 bytes)", ...lines].join("\n");
  expect(parseVmStat(output)).toBe(600_000 * 16_384);
});

describe.runIf(process.platform === "linux")("under ulimit", () => {
  const llmbench = (limit, ...args) => new Shell().start(args, `ulimit ${limit}`).ended;

  /** Its weights are small, and the cache for a full batch would take 34 GB. */
  function writeConfig(changes = {}) {
    const path = join(scratchFolder(), "config.json");
    const sizes = { num_hidden_layers: 8, num_key_value_heads: 4, head_dim: 256 };
    writeFileSync(path, JSON.stringify({ ...modelFixture("llama3").config, ...sizes, ...changes }));
    return path;
  }

  test.each(["-v 8000000", "-v 4000000", "-d 2000000"])("%s, the default cache fits", async (limit) => {
    const run = await llmbench(limit, "throughput", "random:in=8,out=4", writeConfig(), "--dummy-weights", "-n", "2");
    expect(run).toMatchObject({ status: 0 });
  });

  test("-v, doctor and a run both refuse a model that is too large, and name the limit", async () => {
    const config = writeConfig({ hidden_size: 8192, intermediate_size: 16_384 });
    const run = await llmbench("-v 6000000", "throughput", "random:in=8,out=4", config, "--dummy-weights");
    expect(run).toMatchObject({ status: 2, stderr: expect.stringContaining("ulimit -v") });
    expect(await llmbench("-v 6000000", "doctor", config)).toMatchObject({ status: 1 });
  });

  test("-v, a limit too low for threads is refused by name", async () => {
    const { url } = await listeningMock();
    for (const args of [
      ["doctor", writeConfig()],
      ["generate", writeConfig(), "Hi"],
      ["stress", "--url", url],
    ]) {
      const refusal = { status: 2, stderr: expect.stringContaining("`ulimit -v` is 2800000") };
      expect(await llmbench("-v 2800000", ...args)).toMatchObject(refusal);
    }
  });

  test("-v, the load generator's threads can parse HTTP", async () => {
    const { url } = await listeningMock();
    const run = await llmbench("-v 8000000", "stress", "--url", url, "-c", "4", "--workers", "2");
    expect(run).toMatchObject({ status: 0 });
  });
});
