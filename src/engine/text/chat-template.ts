import { existsSync } from "node:fs";
import { join } from "node:path";
import { Template } from "@huggingface/jinja";
import { InputError, messageOf } from "../../errors.ts";
import { readText } from "../models/read-file.ts";
import { TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import type { ChatMessage } from "../types.ts";
import type { TemplateVariables } from "./protocol.ts";

export class ChatTemplate {
  readonly #source: string;
  readonly #namedTokens: Record<string, string>;
  #template: Template | undefined;

  private constructor(source: string, namedTokens: Record<string, string>) {
    this.#source = source;
    this.#namedTokens = namedTokens;
  }

  /** The template's own file wins over the one in `tokenizer_config.json`. */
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

  /** The conversation, ending where the assistant's reply starts. */
  render(messages: readonly ChatMessage[], variables?: TemplateVariables): string {
    try {
      // Parsed on first use, so that a template we cannot parse leaves raw prompts working.
      this.#template ??= new Template(this.#source);
      return this.#template.render({
        ...this.#namedTokens,
        add_generation_prompt: true,
        ...variables,
        messages,
        tools: null,
        documents: null,
      });
    } catch (error) {
      throw new InputError(`The model's chat template failed on these messages: ${messageOf(error)}`);
    }
  }
}
