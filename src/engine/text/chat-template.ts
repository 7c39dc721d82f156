import { existsSync } from "node:fs";
import { join } from "node:path";
import { InputError, messageOf } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { readJsonObject, readText } from "../models/read-file.ts";
import { TOKENIZER_FILES } from "../models/tokenizer-files.ts";
import { type Node, parseTemplate } from "./jinja/parse.ts";
import { renderTemplate } from "./jinja/render.ts";
import { CancelledError } from "./job-queue.ts";

/** Extra variables for a chat template, such as `enable_thinking` or `tools`. */
export type ChatTemplateKwargs = Record<string, unknown>;

/** Marks the end of the last message, so that whatever the template writes after it can be cut off. */
const CONTINUE_TAG = "CONTINUE_FINAL_MESSAGE_TAG";

/** An image's part has no text. */
export type Content = string | readonly { text?: string }[];

/** Leaves out images. */
export const joinText = (content: Content) =>
  typeof content === "string" ? content : content.flatMap(({ text }) => text ?? []).join("\n");

export const hasImages = (content: Content) =>
  typeof content !== "string" && content.some(({ text }) => text === undefined);

const USER = { role: "user", content: "Hi" };
const CALL = { id: "call00001", type: "function", function: { name: "f", arguments: {} } };

/** For each role, a short conversation around a message of that role. */
const PROBES = new Map<unknown, (message: object) => object[]>([
  ["system", (message) => [message, USER]],
  ["developer", (message) => [message, USER]],
  ["user", (message) => [message]],
  ["assistant", (message) => [USER, message, USER]],
  [
    "tool",
    (message) => [USER, { role: "assistant", content: "", tool_calls: [CALL] }, { ...message, tool_call_id: CALL.id }],
  ],
]);

/** It shows in the output of a template that prints a part whole. */
const PART_MARK = "WHOLE_PART";
const PROBE_PARTS = ["FIRST_PART", "SECOND_PART"].map((text) => ({ type: "text", text, other: PART_MARK }));
const PROBE_CONTENTS = { string: "PLAIN_TEXT", part: PROBE_PARTS.slice(0, 1), parts: PROBE_PARTS };

/** Leaves out empty templates. The config has one template, or a list of named ones. */
function readConfigured(configured: unknown): Map<string, string> {
  const named: unknown[] = Array.isArray(configured) ? configured : [{ name: "default", template: configured }];
  const usable = named.filter(isObject).filter(({ template }) => typeof template === "string" && template !== "");
  return new Map(usable.map(({ name, template }) => [name as string, template as string]));
}

/** A vision model's tokenizer may have its text model's template, which knows no images. */
async function readProcessorTemplate(folder: string): Promise<unknown> {
  const paths = [TOKENIZER_FILES.processorTemplate, "processor_config.json"].map((file) => join(folder, file));
  const path = paths.find(existsSync);
  return path && (await readJsonObject(path)).chat_template;
}

export class ChatTemplate {
  readonly #sources: ReadonlyMap<string, string>;
  readonly #namedTokens: Record<string, string>;
  readonly #programs = new Map<string, Node>();
  readonly #probeResults = new Map<string, boolean>();

  /** `sources` has the template `default`, and may have `tool_use`. */
  constructor(sources: ReadonlyMap<string, string>, namedTokens: Record<string, string>) {
    this.#sources = sources;
    this.#namedTokens = namedTokens;
  }

  /** Template files take precedence over the templates in `tokenizer_config.json`. */
  static async read(
    folder: string,
    configured: unknown,
    namedTokens: Record<string, string>,
  ): Promise<ChatTemplate | undefined> {
    const files = Object.entries({ default: TOKENIZER_FILES.chatTemplate, tool_use: TOKENIZER_FILES.toolTemplate });
    const saved = [];
    for (const [name, file] of files) {
      if (existsSync(join(folder, file))) saved.push({ name, template: await readText(join(folder, file)) });
    }
    const sources = readConfigured(saved.length > 0 ? saved : ((await readProcessorTemplate(folder)) ?? configured));
    return sources.has("default") ? new ChatTemplate(sources, namedTokens) : undefined;
  }

  get text(): string {
    return [...this.#sources.values()].join("\n");
  }

  /** Renders checked messages, each with its content in the form that the template reads. */
  renderChat(messages: readonly object[], kwargs: ChatTemplateKwargs = {}): string {
    const fitted = (messages as readonly { role: string; content: Content }[]).map((message) => ({
      ...message,
      content: this.#fitContent(message.role, message.content, kwargs.tools != null),
    }));
    return kwargs.continue_final_message ? this.#renderUnfinished(fitted, kwargs) : this.render(fitted, kwargs);
  }

  /** Renders the conversation, followed by the generation prompt, as transformers' `apply_chat_template` does. */
  render(messages: readonly object[], kwargs?: ChatTemplateKwargs): string {
    const name = kwargs?.tools != null && this.#sources.has("tool_use") ? "tool_use" : "default";
    try {
      // Parse on first use, so that raw prompts still work with a template that cannot be parsed.
      const program = this.#programs.get(name) ?? parseTemplate(this.#sources.get(name) as string);
      this.#programs.set(name, program);
      return renderTemplate(program, {
        ...this.#namedTokens,
        add_generation_prompt: true,
        tools: null,
        documents: null,
        ...kwargs,
        messages,
      });
    } catch (error) {
      if (error instanceof CancelledError) throw error;
      throw new InputError(`The model's chat template failed on these messages: ${messageOf(error)}`);
    }
  }

  /** Text parts are joined, unless the template reads them itself. Some vision models' templates read nothing else. */
  #fitContent(role: string, content: Content, withTools: boolean): Content {
    const reads = (form: keyof typeof PROBE_CONTENTS) => this.#reads(form, role, withTools);
    if (typeof content !== "string") return hasImages(content) || reads("parts") ? content : joinText(content);
    const part = { type: "text", text: content };
    return !reads("string") && reads("part") ? [part] : content;
  }

  /** Many templates loop over parts for only some roles, and would print the others' as a list. So each role is tried. */
  #reads(form: keyof typeof PROBE_CONTENTS, role: string, withTools: boolean): boolean {
    const surround = PROBES.get(role);
    if (!surround) return false;
    const key = `${form} ${role} ${withTools}`;
    let reads = this.#probeResults.get(key);
    if (reads !== undefined) return reads;
    const content = PROBE_CONTENTS[form];
    try {
      const text = this.render(surround({ role, content }), withTools ? { tools: [] } : {});
      reads =
        joinText(content)
          .split("\n")
          .every((line) => text.includes(line)) && !text.includes(PART_MARK);
    } catch (error) {
      if (error instanceof CancelledError) throw error;
      reads = false;
    }
    this.#probeResults.set(key, reads);
    return reads;
  }

  #renderUnfinished(
    messages: { content: Content }[],
    { continue_final_message, ...kwargs }: ChatTemplateKwargs,
  ): string {
    const last = messages.at(-1) ?? { content: "" };
    const addTag = (text: string) => `${text}${CONTINUE_TAG} `;
    const content =
      typeof last.content === "string"
        ? addTag(last.content)
        : last.content.map((part, at, { length }) =>
            at === length - 1 ? { ...part, text: addTag(part.text ?? "") } : part,
          );
    const tagged = [...messages.slice(0, -1), { ...last, content }];
    const text = this.render(tagged, { ...kwargs, add_generation_prompt: false });
    const end = text.lastIndexOf(CONTINUE_TAG);
    if (end < 0) throw new InputError("The last message cannot be continued: the model's chat template leaves it out.");
    // If the template trimmed the space after the tag, it would have trimmed the message too.
    return text[end + CONTINUE_TAG.length] === " " ? text.slice(0, end) : text.slice(0, end).trimEnd();
  }
}
