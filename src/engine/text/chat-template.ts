import { existsSync } from "node:fs";
import { join } from "node:path";
import { Template } from "@huggingface/jinja";
import { InputError, messageOf } from "../../errors.ts";
import { readText } from "../models/read-file.ts";
import { TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import type { ChatMessage } from "../types.ts";

/** Extra variables for a chat template, such as `enable_thinking`. */
export type ChatTemplateKwargs = Record<string, unknown>;

export class ChatTemplate {
  readonly #source: string;
  readonly #namedTokens: Record<string, string>;
  #template: Template | undefined;

  private constructor(source: string, namedTokens: Record<string, string>) {
    this.#source = source;
    this.#namedTokens = namedTokens;
  }

  /** `chat_template.jinja` takes precedence over the template in `tokenizer_config.json`. */
  static async read(
    folder: string,
    configured: unknown,
    namedTokens: Record<string, string>,
  ): Promise<ChatTemplate | undefined> {
    const file = join(folder, TOKENIZER_FILES.chatTemplate);
    const found = existsSync(file) ? await readText(file) : configured;
    const source = Array.isArray(found) ? found.find((named) => named?.name === "default")?.template : found;
    return typeof source === "string" && source !== "" ? new ChatTemplate(source, namedTokens) : undefined;
  }

  /** Renders the conversation, followed by the generation prompt. */
  render(messages: readonly ChatMessage[], kwargs?: ChatTemplateKwargs): string {
    try {
      // Parse on first use, so that raw prompts still work with a template that cannot be parsed.
      this.#template ??= new Template(this.#source);
      return this.#template.render({
        ...this.#namedTokens,
        add_generation_prompt: true,
        tools: null,
        documents: null,
        ...kwargs,
        messages,
      });
    } catch (error) {
      throw new InputError(`The model's chat template failed on these messages: ${messageOf(error)}`);
    }
  }
}
