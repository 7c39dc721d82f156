// Whether ten times the requests cost ten times the time. A tiny model leaves everything but the kernels to show.
import { readFileSync } from "node:fs";
import { grouped } from "../../src/bench/words.ts";
import { tinyModel } from "../../test/support/tiny-model.ts";
import { BIN } from "../client/tools.ts";
import { outputPath } from "../output.ts";
import { run } from "../run.ts";
import type { Section } from "./section.ts";

const COUNTS = [10_000, 100_000];

export const scale: Section = async () => {
  const json = outputPath("throughput.json");
  const results = COUNTS.map((count) => {
    const flags = ["-n", count, "--backend", "cpu", "--no-save", "--json", json, "--csv", outputPath("throughput.csv")];
    run(process.execPath, [BIN, "throughput", "random:in=16,out=8", tinyModel("llama3"), ...flags]);
    return JSON.parse(readFileSync(json, "utf8")) as { durationS: number; peakMemoryBytes: number };
  });
  return {
    title: "llmbench throughput, on a tiny model",
    columns: COUNTS.map((count) => `${grouped(count)} requests`),
    rows: [
      { name: "Seconds", rounds: [{ metrics: results.map((each) => each.durationS) }] },
      { name: "Peak memory, MB", rounds: [{ metrics: results.map((each) => each.peakMemoryBytes / 1e6) }] },
    ],
  };
};
