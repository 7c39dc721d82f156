import type { Case, Setup } from "../cases.ts";
import { run } from "../run.ts";
import type { LlamaCpp } from "./install.ts";
import type { Setting } from "./settings.ts";

/** Tokens a second by llama.cpp's own benchmark programs, which neither sample nor detokenize. */
export function measurePeerCase(peer: LlamaCpp, work: Case, setting: Setting, { threads }: Setup): number {
  const common = ["-m", peer.gguf(setting.format), "-t", threads, "-fa", setting.flashAttention];
  if (work.batch === 1) {
    const lengths = work.phase === "prefill" ? ["-p", work.input, "-n", 0] : ["-p", 0, "-n", work.output];
    const [result] = JSON.parse(run(peer.program("llama-bench"), [...common, ...lengths, "-r", 1, "-o", "json"]));
    return result.avg_ts;
  }
  const output = run(peer.program("llama-batched-bench"), [
    ...common,
    ...["-c", work.batch * (work.input + work.output), setting.unified ? "-kvu" : "-no-kvu"],
    ...["-npp", work.input, "-ntg", work.output, "-npl", work.batch, "--output-format", "jsonl"],
  ]);
  return JSON.parse(output.slice(output.indexOf("{"))).speed_tg;
}
