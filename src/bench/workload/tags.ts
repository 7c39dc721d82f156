// Cache busting for a file's prompts: a few random tokens go before each.
import { asText, type Fields, isObject, withoutNulls } from "../../json.ts";
import type { Inputs } from "../datasets/conversation.ts";
import { estimateTokens, findSystemField, toolsText } from "./prompt-text.ts";
import { concatIds, generateTokens, type TokenPool } from "./synthetic-prompt.ts";
import type { BenchPrompt, TurnSpec } from "./types.ts";

export interface Tags {
  pool: TokenPool;
  key: number;
  /** Under `--no-cache-bust` only warm-ups are tagged. */
  warmUpOnly: boolean;
}

/** The entropy of a tag: enough that no two runs share one by chance. */
const TAG_BITS = 44;
/** Shorter tools are left as written. They are less than the template's own words about tools, which all runs share. */
const LEAST_TAGGED_TOOL_TOKENS = 64;
/** A tag, and less than a block that prompts may share after it. A cache of single tokens, as in SGLang, hits on both. */
const TAGGED_OPENING_TOKENS = 24;

/** With the line break that follows a tag of words. */
export function countTagTokens(pool: TokenPool): number {
  return Math.ceil(TAG_BITS / Math.log2(pool.length)) + (Array.isArray(pool) ? 1 : 0);
}

/** `content` is a text or a list of parts, and `type` is what its API calls a part with text. */
function tagContent(content: unknown, tag: string, type: string): unknown {
  // Content of any other type is left for the server to refuse.
  if (!Array.isArray(content)) return content == null || typeof content === "string" ? tag + asText(content) : content;
  const [first] = content;
  if (typeof first?.text === "string") return content.with(0, { ...first, text: tag + first.text });
  return [{ type, text: tag }, ...content];
}

function tagTool(tool: unknown, tag: string): unknown {
  if (!isObject(tool)) return tool;
  if (isObject(tool.function)) return { ...tool, function: tagTool(tool.function, tag) };
  // The description must come before the schema, even if it is new.
  const { type, name, description, ...rest } = tool;
  return { ...withoutNulls({ type, name }), description: tag + asText(description), ...rest };
}

/** Some templates put the tools before the first message, where its tag would not cover them. */
function tagTools(fields: Fields | undefined, tag: string): Fields | undefined {
  if (!fields || estimateTokens(toolsText(fields)) < LEAST_TAGGED_TOOL_TOKENS) return undefined;
  const name = fields.tools ? "tools" : "functions";
  const tools = fields[name] as unknown[];
  // A tool that the server runs, such as web search, takes no description.
  const at = tools.findIndex(
    (tool) => isObject(tool) && ["function", "custom"].includes(asText(tool.type ?? "function")),
  );
  return at < 0 ? undefined : { ...fields, [name]: tools.with(at, tagTool(tools[at], tag)) };
}

/** A reranker reads the query first, once for each document. Token ids can't take words. */
function tagInputs({ inputs, query }: Inputs, tag: string): [Inputs, tags: number] {
  if (query !== undefined) return [{ inputs, query: tag + query }, inputs.length];
  const tagged = inputs.map((input) => (typeof input === "string" ? tag + input : input));
  return [{ inputs: tagged }, inputs.filter((input) => typeof input === "string").length];
}

function tagPrompt(prompt: BenchPrompt, tag: string, partType: string): [BenchPrompt, tags: number] {
  if (typeof prompt === "string") return [tag + prompt, 1];
  if (!Array.isArray(prompt)) return tagInputs(prompt as Inputs, tag);
  const at = prompt.findIndex(({ role }) => role !== undefined);
  if (at < 0) return [prompt, 0];
  return [prompt.with(at, { ...prompt[at], content: tagContent(prompt[at]?.content, tag, partType) as string }), 1];
}

/**
 * Requests with one `number` get one tag, so they share what their records share. `opens` says that the turn's content
 * starts a prompt. Any other turn has only its fields tagged, to match the turn before.
 */
export function addTag(turnSpec: TurnSpec, { pool, key }: Tags, number: number, opens = true): TurnSpec {
  const tagTokens = countTagTokens(pool);
  const tokens = generateTokens(pool, [{ key, number, length: tagTokens - (Array.isArray(pool) ? 1 : 0) }]);
  let { content, fields, api } = turnSpec;
  let tags = 1;
  if (typeof tokens !== "string") content = opens ? concatIds(tokens, content as Int32Array) : content;
  else {
    const tag = `${tokens}\n`;
    const system = findSystemField(api);
    if (system && fields?.[system]) fields = { ...fields, [system]: tagContent(fields[system], tag, "text") };
    else if (opens) [content, tags] = tagPrompt(content, tag, api === "responses" ? "input_text" : "text");
    const withTools = tagTools(fields, tag);
    if (withTools) [fields, tags] = [withTools, tags + 1];
  }
  const added = opens ? tags * tagTokens : 0;
  const { inputTokens, cacheableTokens } = turnSpec;
  return {
    ...turnSpec,
    content,
    inputTokens: inputTokens + added,
    ...(fields && { fields }),
    ...(cacheableTokens && { cacheableTokens: cacheableTokens + added }),
    ...(added > 0 && { mayHitTokens: tags * TAGGED_OPENING_TOKENS }),
  };
}
