// How each model family writes tool calls and reasoning, for checkpoints that have no `response_template`.
import type { Fields } from "../../json.ts";
import { escapeRegex } from "./regex.ts";

/** The one spelling of a call that a grammar allows. */
export interface CallSyntax {
  /** Once the model has written this, a call must follow. Without one, calls take the place of the answer. */
  trigger?: string;
  /** The model may write this before its calls. */
  optionalPrefix?: string;
  begin(name: string): string;
  /** In a family that numbers its calls, the number follows `begin`, and this follows the number. */
  afterNumber?: string;
  /** Each argument is `begin`, its name, `separator`, its value and `end`. Default: the arguments are a JSON object. */
  parameters?: { begin: string; separator: string; end: string };
  end: string;
  /** Goes between calls. Without one, the family's turns have a single call. */
  separator?: string;
  /** Go around all of a turn's calls. */
  list?: { open: string; close: string };
}

interface Family {
  /** A chat template is of this family if it has all of these. */
  templatePatterns: RegExp[];
  /** The `fields` of a response template. */
  fields: Fields;
}

export interface ToolFamily extends Family {
  /** Fields for calls that no marker sets apart. JSON in the middle of an answer is text, so they only start a reply. */
  unmarkedFields?: Fields;
  /** A pattern for a call that also ends the reasoning, in a family that may forget to close it. */
  endsReasoning?: string;
  syntax: CallSyntax;
  /** What a call's id must be in a history: nine letters or digits, or `functions.NAME:NUMBER`. */
  ids?: "short" | "numbered";
}

export interface ReasoningFamily extends Family {
  open: string;
  close: string;
  /** What must follow `close`. Default: up to two line breaks. */
  afterClose?: string;
  /** What starts the answer, in a family that marks it. */
  answerOpen?: string;
}

const NAMED_CALL = { type: "function", function: { name: "{name}", arguments: "{content}" } };
const JSON_CALL = { repeats: true, content: "json", transform: { type: "function", function: "{content}" } };
const NAMED_JSON_CALL = { repeats: true, content: "json", transform: NAMED_CALL };

const beginJsonCall = (name: string, key = "arguments") => `{"name": ${JSON.stringify(name)}, "${key}": `;

/** In gpt-oss's harmony format, a turn is a series of messages. The prompt has already started the first. */
const HARMONY_START = String.raw`(?:<\|start\|>assistant)?`;
const HARMONY_PATTERNS = [/<\|channel\|>final<\|message\|>/];
const HARMONY_CONTENT = {
  open_pattern: String.raw`${HARMONY_START}<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w*)?<\|message\|>`,
  close: ["<|end|>", "<|return|>"],
  repeats: true,
  join: "\n",
};

const MISTRAL_FIELDS = {
  tool_calls: {
    ...NAMED_JSON_CALL,
    open_pattern: String.raw`\[TOOL_CALLS\]\s*(?P<name>[^\s\[{]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?`,
  },
  // Tokenizers before version 11 write one list.
  tool_calls_list: { open_pattern: String.raw`\[TOOL_CALLS\]\s*(?=\[)`, repeats: true, content: "json" },
};

function describeGlm(lineBreak: string, templatePatterns: RegExp[]): ToolFamily {
  return {
    templatePatterns: [/<tool_call>/, ...templatePatterns],
    fields: {
      tool_calls: {
        open_pattern: String.raw`<tool_call>\s*(?P<name>[^\s<{]+)`,
        close: "</tool_call>",
        repeats: true,
        content: "xml-inline",
        content_args: {
          tag_pattern: String.raw`<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>`,
          string_delims: [["<arg_value>", "</arg_value>"]],
        },
        transform: NAMED_CALL,
      },
    },
    syntax: {
      trigger: "<tool_call>",
      begin: (name) => `<tool_call>${name}`,
      parameters: {
        begin: `${lineBreak}<arg_key>`,
        separator: `</arg_key>${lineBreak}<arg_value>`,
        end: "</arg_value>",
      },
      end: `${lineBreak}</tool_call>`,
      separator: lineBreak,
    },
  };
}

/** The patterns of one call in a section of calls. The section's markers go with its first and last calls. */
function inSection(list: { open: string; close: string }, open: string, close: string) {
  const [before, after] = [list.open, list.close].map((marker) => escapeRegex(marker.trim()));
  return {
    open_pattern: String.raw`(?:${before}\s*)?${open}`,
    close_pattern: String.raw`${close}(?:\s*${after})?`,
  };
}

const DEEPSEEK_SECTION = { open: "<｜tool▁calls▁begin｜>", close: "<｜tool▁calls▁end｜>" };
const KIMI_SECTION = { open: "<|tool_calls_section_begin|>", close: "<|tool_calls_section_end|>" };
const MINIMAX_SECTION = { open: "<minimax:tool_call>\n", close: "</minimax:tool_call>" };

/** The first family whose `templatePatterns` match is chosen. The names are vLLM's, where it has one. */
export const TOOL_FAMILIES = {
  qwen3_coder: {
    templatePatterns: [/<tool_call>/, /<function=/, /<parameter=/],
    fields: {
      tool_calls: {
        open_pattern: String.raw`<tool_call>\s*<function=(?P<name>[^<>\n]+)>`,
        close_pattern: String.raw`</function>\s*</tool_call>`,
        repeats: true,
        content: "xml-inline",
        // Only one line break on each side is layout, so a value keeps its indentation. The next tag also ends it.
        content_args: {
          tag_pattern: String.raw`<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)(?:\n</parameter>|</parameter>\s*\Z|(?:</parameter>\s*|\n)(?=<parameter=))`,
          string_delims: [["<parameter=", "</parameter>"]],
        },
        transform: NAMED_CALL,
      },
    },
    endsReasoning: String.raw`<tool_call>\s*<function=`,
    syntax: {
      trigger: "<tool_call>",
      begin: (name) => `<tool_call>\n<function=${name}>\n`,
      parameters: { begin: "<parameter=", separator: ">\n", end: "\n</parameter>\n" },
      end: "</function>\n</tool_call>",
      separator: "\n",
    },
  },
  glm45: describeGlm("\n", [/<\/arg_key>(\n|\\n)/]),
  glm47: describeGlm("", [/<arg_key>/]),
  hermes: {
    templatePatterns: [/<tool_call>/, /\\?"arguments\\?":/],
    fields: { tool_calls: { ...JSON_CALL, open: "<tool_call>", close: "</tool_call>" } },
    syntax: {
      trigger: "<tool_call>",
      begin: (name) => `<tool_call>\n${beginJsonCall(name)}`,
      end: "}\n</tool_call>",
      separator: "\n",
    },
  },
  llama3_json: {
    templatePatterns: [/<\|(start_header_id|header_start)\|>/, /"parameters": /],
    fields: { tool_calls: { ...JSON_CALL, open_pattern: String.raw`<\|python_tag\|>\s*(?=\{)` } },
    unmarkedFields: { tool_calls: { ...JSON_CALL, open_pattern: String.raw`;?\s*(?=\{\s*"(?:name|type)")` } },
    syntax: { optionalPrefix: "<|python_tag|>", begin: (name) => beginJsonCall(name, "parameters"), end: "}" },
  },
  mistral: {
    templatePatterns: [/\[TOOL_CALLS\]/, /\[ARGS\]/],
    fields: MISTRAL_FIELDS,
    syntax: { trigger: "[TOOL_CALLS]", begin: (name) => `[TOOL_CALLS]${name}[ARGS]`, end: "", separator: "" },
    ids: "short",
  },
  mistral_list: {
    templatePatterns: [/\[TOOL_CALLS\]/],
    fields: MISTRAL_FIELDS,
    syntax: {
      trigger: "[TOOL_CALLS]",
      begin: beginJsonCall,
      end: "}",
      separator: ", ",
      list: { open: "[TOOL_CALLS][", close: "]" },
    },
    ids: "short",
  },
  openai: {
    templatePatterns: HARMONY_PATTERNS,
    fields: {
      content: HARMONY_CONTENT,
      tool_calls: {
        ...NAMED_JSON_CALL,
        // The recipient may come before or after the channel.
        open_pattern: String.raw`${HARMONY_START}(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+)(?: ?<\|channel\|>\w+)? ?(?:<\|constrain\|>)? ?\w*<\|message\|>`,
        close: ["<|call|>", "<|end|>"],
      },
    },
    syntax: {
      begin: (name) => `<|channel|>commentary to=functions.${name} <|constrain|>json<|message|>`,
      // `<|call|>` is a stop token, so it is no part of the grammar.
      end: "",
    },
  },
  gemma4: {
    templatePatterns: [/<\|tool_call>call:/],
    fields: {
      tool_calls: {
        ...NAMED_JSON_CALL,
        open_pattern: String.raw`<\|tool_call>call:(?P<name>[^\s<{]+)`,
        close: "<tool_call|>",
        content_args: { unquoted_keys: true, string_delims: [['<|"|>', '<|"|>']] },
      },
    },
    syntax: {
      trigger: "<|tool_call>",
      // A grammar has no way to spell Gemma's strings, so it asks for JSON, which the parser also reads.
      begin: (name) => `<|tool_call>call:${name}`,
      end: "<tool_call|>",
      separator: "",
    },
  },
  deepseek_v3: {
    templatePatterns: [/<｜tool▁calls▁begin｜>/, /```json/],
    fields: {
      tool_calls: {
        ...NAMED_JSON_CALL,
        ...inSection(
          DEEPSEEK_SECTION,
          "<｜tool▁call▁begin｜>function<｜tool▁sep｜>(?P<name>[^\\s<]+)\\s*```json",
          "```\\s*<｜tool▁call▁end｜>",
        ),
      },
    },
    syntax: {
      trigger: DEEPSEEK_SECTION.open,
      begin: (name) => `<｜tool▁call▁begin｜>function<｜tool▁sep｜>${name}\n\`\`\`json\n`,
      end: "\n```<｜tool▁call▁end｜>",
      separator: "\n",
      list: DEEPSEEK_SECTION,
    },
  },
  deepseek_v31: {
    templatePatterns: [/<｜tool▁calls▁begin｜>/],
    fields: {
      tool_calls: {
        ...NAMED_JSON_CALL,
        ...inSection(DEEPSEEK_SECTION, "<｜tool▁call▁begin｜>(?P<name>[^\\s<]+)<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
      },
    },
    syntax: {
      trigger: DEEPSEEK_SECTION.open,
      begin: (name) => `<｜tool▁call▁begin｜>${name}<｜tool▁sep｜>`,
      end: "<｜tool▁call▁end｜>",
      separator: "",
      list: DEEPSEEK_SECTION,
    },
  },
  kimi_k2: {
    templatePatterns: [/<\|tool_calls_section_begin\|>/],
    fields: {
      tool_calls: {
        ...NAMED_JSON_CALL,
        ...inSection(
          KIMI_SECTION,
          String.raw`<\|tool_call_begin\|>\s*(?:functions\.)?(?P<name>[^\s<]+):\d+\s*<\|tool_call_argument_begin\|>`,
          String.raw`<\|tool_call_end\|>`,
        ),
      },
    },
    syntax: {
      trigger: KIMI_SECTION.open,
      begin: (name) => `<|tool_call_begin|>functions.${name}:`,
      afterNumber: "<|tool_call_argument_begin|>",
      end: "<|tool_call_end|>",
      separator: "",
      list: KIMI_SECTION,
    },
    ids: "numbered",
  },
  minimax_m2: {
    templatePatterns: [/<minimax:tool_call>/],
    fields: {
      tool_calls: {
        ...inSection(MINIMAX_SECTION, String.raw`<invoke name=["']?(?P<name>[^\s"'<>]+)["']?>`, "</invoke>"),
        repeats: true,
        content: "xml-inline",
        content_args: {
          tag_pattern: String.raw`<parameter name=["']?(?P<key>[^"'<>\n]+)["']?>(?P<value>.*?)</parameter>`,
          string_delims: [["<parameter name=", "</parameter>"]],
        },
        transform: NAMED_CALL,
      },
    },
    syntax: {
      trigger: "<minimax:tool_call>",
      begin: (name) => `<invoke name="${name}">\n`,
      parameters: { begin: '<parameter name="', separator: '">', end: "</parameter>\n" },
      end: "</invoke>\n",
      separator: "",
      list: MINIMAX_SECTION,
    },
  },
} satisfies Record<string, ToolFamily>;

/** For a required or named call from a model that has no format of its own: a JSON object on each line. */
export const PLAIN_JSON_CALLS: ToolFamily = {
  templatePatterns: [],
  fields: {},
  unmarkedFields: { tool_calls: { ...JSON_CALL, open_pattern: String.raw`(?=\{"name")` } },
  syntax: { begin: beginJsonCall, end: "}", separator: "\n" },
};

export function describeReasoning(open: string, close: string, templatePatterns: RegExp[] = []): ReasoningFamily {
  return { templatePatterns, fields: { reasoning_content: { open, close } }, open, close };
}

export const REASONING_FAMILIES = {
  gemma4: describeReasoning("<|channel>thought", "<channel|>", [/<\|channel>thought/]),
  mistral: describeReasoning("[THINK]", "[/THINK]", [/\[THINK\]/]),
  openai_gptoss: {
    templatePatterns: HARMONY_PATTERNS,
    fields: {
      content: HARMONY_CONTENT,
      reasoning_content: {
        open_pattern: String.raw`${HARMONY_START}<\|channel\|>analysis<\|message\|>`,
        close: "<|end|>",
        repeats: true,
        join: "\n",
      },
    },
    open: "<|channel|>analysis<|message|>",
    close: "<|end|>",
    afterClose: "<|start|>assistant",
    answerOpen: "<|channel|>final<|message|>",
  },
  qwen3: describeReasoning("<think>", "</think>", [/<\/?think>/]),
} satisfies Record<string, ReasoningFamily>;

/** The families again, with vLLM's other names for them. */
export const TOOL_CALL_PARSERS = { ...TOOL_FAMILIES, qwen3_xml: TOOL_FAMILIES.qwen3_coder };
export const REASONING_PARSERS = {
  ...REASONING_FAMILIES,
  deepseek_r1: REASONING_FAMILIES.qwen3,
  deepseek_v3: REASONING_FAMILIES.qwen3,
  kimi_k2: REASONING_FAMILIES.qwen3,
  minimax_m2: REASONING_FAMILIES.qwen3,
  glm45: REASONING_FAMILIES.qwen3,
  glm47: REASONING_FAMILIES.qwen3,
};

export const PARSER_NAMES = {
  toolCall: ["auto", "none", ...Object.keys(TOOL_CALL_PARSERS).sort()],
  reasoning: ["auto", "none", ...Object.keys(REASONING_PARSERS).sort()],
};

export interface ParserOptions {
  /** The format of the model's tool calls. Default `auto`: its `response_template`, or else by its chat template. */
  toolCallParser?: "auto" | "none" | keyof typeof TOOL_CALL_PARSERS;
  /** The same for its reasoning. `none` leaves the reasoning in the text. */
  reasoningParser?: "auto" | "none" | keyof typeof REASONING_PARSERS;
}
