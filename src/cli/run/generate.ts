import type { Engine } from "../../engine/engine.ts";
import { prepareEngine } from "../../engine/loader.ts";
import { pipelineOver } from "../../engine/pipeline.ts";
import { checkSettings } from "../../engine/settings.ts";
import type { Prompt } from "../../engine/types.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { pipelineOptionsOf } from "../flags/engine.ts";
import type { GenerateFlags } from "../generate.ts";
import { interruptible } from "../interrupt.ts";
import { log } from "../log.ts";
import { printInOrder, savedResult } from "../output/answers.ts";
import { jsonText, optionalOutput, readerStream } from "../output/file.ts";
import { withProgress } from "../progress-display.ts";
import { inFlagTerms, settingsOf } from "./generate-settings.ts";
import { refuseSwappedPrompt } from "./swapped.ts";

function promptsOf(texts: string[], { tokenizer }: Engine, raw: boolean | undefined): Prompt[] {
  if (raw) return texts;
  if (!tokenizer?.hasChatTemplate) {
    log.warn("The model has no chat template, so it continues each prompt as plain text, as with --raw.");
    return texts;
  }
  // The template would hide that a prompt is empty.
  return texts.map((content) => (content === "" ? content : { messages: [{ role: "user", content }] }));
}

export async function runGenerate(model: string, texts: string[], flags: GenerateFlags): Promise<number> {
  const options = pipelineOptionsOf(flags);
  const json = optionalOutput("--json", flags.json);
  refuseSwappedPrompt(model, texts);
  const settings = await settingsOf(flags);
  return withProgress(async (display) => {
    const prepared = await prepareEngine(model, { ...options, onProgress: display.update });
    try {
      if (!prepared.hasTokenizer)
        throw new InputError("The model has no tokenizer to read the prompts with. Add --tokenizer.");
      inFlagTerms(() => checkSettings(settings, prepared));
      const engine = await prepared.start();
      const prompts = promptsOf(texts, engine, flags.raw);
      const pipeline = pipelineOver(engine);

      const out = readerStream([json]);
      const interrupt = interruptible();
      const readerLeft = new AbortController();
      if (!json) out.once("error", () => readerLeft.abort());
      const signal = AbortSignal.any([interrupt, readerLeft.signal]);
      const updates = pipeline.stream(prompts, { ...settings, signal });
      const results = await printInOrder(updates, [prompts.length, settings.n ?? 1], out);
      json?.replace(jsonText(prompts.map((_, index) => savedResult(results[index]))));

      if (interrupt.aborted) return EXIT.interrupted;
      const answers = results.flatMap((result) => result.choices ?? [result]);
      return answers.some(({ finishReason }) => finishReason === "error") ? EXIT.failed : EXIT.done;
    } finally {
      await prepared.close();
    }
  });
}
