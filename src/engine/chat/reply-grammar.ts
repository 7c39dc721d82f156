// The grammar of a constrained reply: free reasoning, and then tool calls or an answer.
import { bareValuePattern, type Format, type Tag } from "../sampling/format.ts";
import type { CallSyntax, ReasoningFamily } from "./families.ts";
import type { Stage } from "./reply-format.ts";
import type { ChatRequest } from "./request.ts";
import type { Tool } from "./types.ts";

const ANY_TEXT: Format = { type: "any_text" };
const NO_ARGUMENTS = { properties: {}, additionalProperties: false };

const exactly = (value: string): Format => ({ type: "const_string", value });
const matching = (pattern: string): Format => ({ type: "regex", pattern });
const sequence = (...elements: Format[]): Format => ({ type: "sequence", elements });
const either = (...elements: Format[]): Format => ({ type: "or", elements });
const tag = (begin: string, content: Format, end: string): Tag => ({ type: "tag", begin, content, end });

/** Without `enforced`, the arguments only have to be well formed. */
function describeArguments({ function: { parameters } }: Tool, syntax: CallSyntax, enforced: boolean): Format {
  const json_schema = { ...(enforced && (parameters ?? NO_ARGUMENTS)), type: "object" };
  if (!syntax.parameters) return { type: "json_schema", json_schema };
  if (enforced) return { type: "xml_parameters", json_schema, syntax: syntax.parameters };
  const { begin, separator, end } = syntax.parameters;
  const value = matching(bareValuePattern(syntax.parameters));
  const argument = tag(begin, sequence(matching('[^<>"\\x00-\\x1f]+'), exactly(separator), value), end);
  return { type: "tags_with_separator", tags: [argument], separator: "" };
}

/** `answer` is undefined for free text. */
function describeCallsOrAnswer(chat: ChatRequest, answer: Format | undefined, answerOpen: string): Format {
  const { tools, callRequired } = chat;
  const { syntax } = chat.format.callFamily;
  const { trigger, optionalPrefix, afterNumber, separator, list } = syntax;
  const stop_after_first = !chat.parallel || separator === undefined;
  const tags = tools.map((tool) => {
    const content = describeArguments(tool, syntax, callRequired || tool.function.strict === true);
    const numbered = afterNumber && sequence(matching("[0-9]{1,4}"), exactly(afterNumber), content);
    return tag(syntax.begin(tool.function.name), numbered || content, syntax.end);
  });
  const series: Format = {
    type: "tags_with_separator",
    tags,
    separator: separator ?? "",
    at_least_one: true,
    stop_after_first,
  };
  const listed = list && tag(list.open, series, list.close);
  const calls = listed ?? (optionalPrefix ? sequence(either(exactly(""), exactly(optionalPrefix)), series) : series);
  if (callRequired) return calls;
  if (answerOpen) return either(calls, sequence(exactly(answerOpen), answer ?? ANY_TEXT));
  if (answer) return either(calls, answer);
  // Where calls have no marker, an answer must not start like one, nor with a marker.
  if (!trigger) return either(calls, sequence(matching("[^{;<\\x00-\\x20]"), ANY_TEXT));
  return { type: "triggered_tags", triggers: [trigger], tags: listed ? [listed] : tags, stop_after_first };
}

function describeThinking({ open, close, afterClose }: ReasoningFamily, stage: Stage): Format {
  // Chat templates put line breaks around the markers, so models expect to write them.
  const after = afterClose ? exactly(afterClose) : matching("\\n{0,2}");
  if (stage === "reasoning") return sequence(tag("", ANY_TEXT, close), after);
  return either(exactly(""), sequence(matching("\\n?"), tag(open, ANY_TEXT, close), after));
}

/** `answer` binds the answer alone. It may be undefined only if the chat has tools. */
export function buildReplyGrammar(chat: ChatRequest, stage: Stage, answer: Format | undefined): Format {
  const reasoning = stage === "answer" ? undefined : chat.format.reasoning;
  const answerOpen = reasoning?.answerOpen ?? "";
  const rest =
    answer && chat.tools.length === 0
      ? [...(answerOpen ? [exactly(answerOpen)] : []), answer]
      : [describeCallsOrAnswer(chat, answer, answerOpen)];
  return reasoning ? sequence(describeThinking(reasoning, stage), ...rest) : (rest[0] as Format);
}
