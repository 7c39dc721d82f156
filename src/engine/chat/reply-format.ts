// Chooses how a model's replies are parsed, and finds how far a prompt has already taken the reply.
import { messageOf } from "../../errors.ts";
import type { TokenizerInfo } from "../text/vocabulary.ts";
import {
  describeReasoning,
  type ParserOptions,
  PLAIN_JSON_CALLS,
  REASONING_FAMILIES,
  REASONING_PARSERS,
  type ReasoningFamily,
  TOOL_CALL_PARSERS,
  TOOL_FAMILIES,
  type ToolFamily,
} from "./families.ts";
import { escapeRegex, findAll } from "./regex.ts";
import { compileFields, compileResponseTemplate, type ReplyField, type ResponseTemplate } from "./response-template.ts";

/** How far a prompt has taken the assistant's turn. At the start, the model chooses whether to reason. */
export type Stage = "start" | "reasoning" | "answer";

export interface PromptEnd {
  /** The prompt's last tokens, special ones included. */
  text: string;
  /** The content of the last message, if the model is to continue it. */
  continued: string | undefined;
}

/** Stands for a continued message, which may be too long to parse again. */
const EARLIER_TEXT = ".";

function detect<Family extends { templatePatterns: RegExp[] }>(families: Record<string, Family>, template: string) {
  return Object.values(families).find(({ templatePatterns }) =>
    templatePatterns.every((pattern) => pattern.test(template)),
  );
}

function compileFamilies(tools: ToolFamily, reasoning: ReasoningFamily | undefined, endsReasoning?: string) {
  const fields = { content: {}, ...reasoning?.fields, ...tools.fields };
  if (reasoning && endsReasoning) {
    // A call that is followed by the closing marker was only a draft. This lookahead fails on each draft, and the
    // matcher remembers failures, so many drafts take linear time.
    const close = escapeRegex(reasoning.close);
    const close_pattern = `${close}|(?=${endsReasoning}(?:(?!${close}).)*\\Z)`;
    Object.assign(fields, { reasoning_content: { open: reasoning.open, close_pattern } });
  }
  const unmarked = compileFields(tools.unmarkedFields ?? {}).map((field) => ({ ...field, precedesAnswer: true }));
  return [...compileFields(fields), ...unmarked];
}

export class ReplyFormat {
  readonly tools: ToolFamily | undefined;
  /** How calls are spelled under a grammar, and in a history that the chat template cannot take. */
  readonly callFamily: ToolFamily;
  readonly reasoning: ReasoningFamily | undefined;
  /** Whether the chat template shows tool definitions, and earlier calls, to the model. */
  readonly rendersTools: boolean;
  readonly rendersCalls: boolean;
  /** Whether it has the role `developer`. */
  readonly knowsDeveloper: boolean;
  /** Whether the model's own calls can be read, with no grammar to shape them. */
  readonly parsesCalls: boolean;
  readonly #checkpoint: ResponseTemplate | undefined;
  /** Compiled on first use. */
  readonly #familyFields: { exact?: ReplyField[]; lenient?: ReplyField[] } = {};
  readonly #hasOwnCalls: boolean;
  readonly #keepsReasoning: boolean;

  constructor(
    { chatTemplateText: template, responseTemplate }: Pick<TokenizerInfo, "chatTemplateText" | "responseTemplate">,
    { toolCallParser = "auto", reasoningParser = "auto" }: ParserOptions = {},
    warn: (message: string) => void = () => {},
  ) {
    const overridden = [toolCallParser, reasoningParser].some((name) => name !== "auto" && name !== "none");
    try {
      if (responseTemplate != null && !overridden) this.#checkpoint = compileResponseTemplate(responseTemplate);
    } catch (error) {
      warn(`The model's response_template is not used, so its chat template picks the parsers: ${messageOf(error)}.`);
    }
    const findField = (wanted: string) => this.#checkpoint?.fields.find(({ role }) => role === wanted);
    const markers = findField("reasoning")?.markers;
    if (toolCallParser === "auto") this.tools = detect<ToolFamily>(TOOL_FAMILIES, template);
    else if (toolCallParser !== "none") this.tools = TOOL_CALL_PARSERS[toolCallParser];
    if (reasoningParser === "auto") {
      this.reasoning =
        detect<ReasoningFamily>(REASONING_FAMILIES, template) ??
        (markers && describeReasoning(markers.open, markers.close));
    } else if (reasoningParser !== "none") this.reasoning = REASONING_PARSERS[reasoningParser];
    // The variable counts, but not the word in a prompt's text, nor a message's field of that name.
    this.rendersTools = /\{[{%][^}]*(?<![\w.'"])tools\b/.test(template);
    // A template that shows no tools has no use for calls, and mentions them at most to drop or refuse them.
    this.rendersCalls = this.rendersTools && /\btool_calls\b/.test(template);
    this.knowsDeveloper = /["']developer["']/.test(template);
    this.#hasOwnCalls = toolCallParser === "auto" && this.rendersTools && findField("toolCalls") !== undefined;
    this.parsesCalls = this.tools !== undefined || this.#hasOwnCalls;
    this.#keepsReasoning = reasoningParser === "none";
    this.callFamily = this.tools ?? PLAIN_JSON_CALLS;
  }

  #compileFields(kind: "exact" | "lenient"): ReplyField[] {
    const endsReasoning = kind === "lenient" ? this.callFamily.endsReasoning : undefined;
    this.#familyFields[kind] ??= compileFamilies(this.callFamily, this.reasoning, endsReasoning);
    return this.#familyFields[kind];
  }

  /** Families share their markers across many chat templates, so this looks for the markers and needs no anchor. */
  findStage({ text, continued }: PromptEnd): Stage {
    if (!this.reasoning) return continued ? "answer" : "start";
    const { open, close, answerOpen } = this.reasoning;
    if (continued) return continued.trimStart().startsWith(open) && !continued.includes(close) ? "reasoning" : "answer";
    const end = text.trimEnd();
    return end.endsWith(open) ? "reasoning" : end.endsWith(answerOpen ?? close) ? "answer" : "start";
  }

  /**
   * Gives the fields to parse a reply by, and what the prompt holds of them. Under a grammar the reply is spelled as
   * its family's syntax says, so the family's fields are used and not the checkpoint's.
   */
  describe(prompt: PromptEnd, { withCalls, constrained }: { withCalls: boolean; constrained: boolean }) {
    const own = this.#checkpoint;
    const isEnough = own && (!withCalls || this.#hasOwnCalls);
    const checkpoint = isEnough && !constrained ? own : undefined;
    const all = checkpoint?.fields ?? this.#compileFields(withCalls && !constrained ? "lenient" : "exact");
    const fields = all.filter(({ role }) =>
      role === "toolCalls" ? withCalls : role === "content" || !this.#keepsReasoning,
    );
    const afterAnchor = checkpoint && !prompt.continued ? readAfterAnchor(checkpoint, prompt.text) : undefined;
    return { fields, prefix: afterAnchor ?? this.#spellStage(prompt) };
  }

  #spellStage(prompt: PromptEnd): string {
    const { open = "", close = "", answerOpen } = this.reasoning ?? {};
    const stage = this.findStage(prompt);
    const markers = { start: "", reasoning: open, answer: answerOpen ?? open + close };
    return markers[stage] + (prompt.continued ? EARLIER_TEXT : "");
  }
}

function readAfterAnchor({ anchor }: ResponseTemplate, text: string): string | undefined {
  const chars = [...text];
  const last = findAll(anchor, chars).at(-1);
  return last && chars.slice(last.end).join("");
}
