import { benchmarkActionEntries, vllmResult } from "../../bench/compare/exports.ts";
import { comparisonJunit, comparisonMarkdown, comparisonText } from "../../bench/compare/formats.ts";
import { defaultMetrics } from "../../bench/compare/metrics.ts";
import type { Run } from "../../bench/compare/runs.ts";
import type { Comparison } from "../../bench/compare/types.ts";
import { comparisonPage } from "../../bench/html/comparison.ts";
import type { CompareFlags } from "../compare.ts";
import { EXIT } from "../exit.ts";
import { type Inputs, jsonText, OutputFile, optionalOutput, readerStream } from "./file.ts";
import { Saver } from "./saving.ts";

type Render = (comparison: Comparison, candidate: Run[]) => string;

/** Where a comparison goes. Making one checks every path. */
export class CompareOutputs {
  readonly saver = new Saver();
  readonly #flags: CompareFlags;
  readonly #files: [file: OutputFile | undefined, render: Render][];

  constructor(flags: CompareFlags, inputs: Inputs) {
    this.#flags = flags;
    this.#files = [
      [optionalOutput("--json", flags.json), jsonText],
      [optionalOutput("--html", flags.html), comparisonPage],
      [optionalOutput("--markdown", flags.markdown), comparisonMarkdown],
      [
        optionalOutput("--junit", flags.junit),
        (comparison) => comparisonJunit(comparison, flags.inconclusive === "fail"),
      ],
      [optionalOutput("--vllm-json", flags.vllmJson), (_, runs) => jsonText(vllmResult(runs))],
      [
        optionalOutput("--benchmark-action", flags.benchmarkAction),
        (_, runs) => jsonText(benchmarkActionEntries(runs, flags.metrics ?? defaultMetrics(runs))),
      ],
    ];
    OutputFile.checkDistinct(
      this.#files.map(([file]) => file),
      inputs,
    );
  }

  /** Saves and prints, and gives the exit status. */
  finish(comparison: Comparison, candidate: Run[]): number {
    for (const [file, render] of this.#files)
      this.saver.attempt(file, (to) => to.replace(render(comparison, candidate)));
    const files = this.#files.map(([file]) => file);
    this.saver.announce(files);
    readerStream(files).write(comparisonText(comparison));
    const { inconclusive } = this.#flags;
    const outcome = comparison.decision === "inconclusive" ? (inconclusive ?? "inconclusive") : comparison.decision;
    if (this.saver.hasFailed || outcome === "regression" || outcome === "fail") return EXIT.failed;
    return outcome === "pass" ? EXIT.done : EXIT.inconclusive;
  }
}
