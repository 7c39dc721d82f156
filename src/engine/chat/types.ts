// The library's chat types. Messages, tools and calls have OpenAI's shapes, so they can be passed on unchanged.

export interface Tool {
  type: "function";
  function: {
    name: string;
    description?: string;
    /** A JSON Schema for the arguments. */
    parameters?: Record<string, unknown>;
    /** Makes every call of this tool match `parameters`, also when the model chooses whether to call. */
    strict?: boolean | null;
  };
}

export type ToolChoice = "none" | "auto" | "required" | { type: "function"; function: { name: string } };

export interface ToolCall {
  id: string;
  type: "function";
  /** `arguments` is a JSON object, as text. */
  function: { name: string; arguments: string };
}

export interface TextPart {
  type: "text";
  text: string;
}

/** A data URL, a file's path or `file:` URL, or the file's bytes, which must not change until the prompt's result. */
export type ImageSource = string | URL | Uint8Array;

/** OpenAI's form, or that of transformers. */
export type ImagePart =
  | { type: "image_url"; image_url: { url: ImageSource; detail?: "auto" | "high" } }
  | { type: "image"; image: ImageSource };

/** The chat template also gets any other field of a message. */
export interface ChatMessage {
  role: string;
  /** Only an assistant's message may have no content. */
  content?: string | readonly (TextPart | ImagePart)[] | null;
  name?: string;
  /** The thinking that came before an assistant's earlier reply. Either name will do. */
  reasoning?: string;
  reasoning_content?: string;
  tool_calls?: readonly ToolCall[];
  /** In a message with the role `tool`, the call that it answers. */
  tool_call_id?: string;
}

/** The settings that apply only to a prompt of `messages`. */
export interface ChatSettings {
  tools?: readonly Tool[];
  /** Default `auto`: the model chooses whether to call a tool. */
  toolChoice?: ToolChoice;
  /** Whether a reply may have several calls. Default true. */
  parallelToolCalls?: boolean;
  /** Goes to the chat template. `none` also turns thinking off, in templates that have `enable_thinking`. */
  reasoningEffort?: "none" | "minimal" | "low" | "medium" | "high" | "xhigh" | "max";
  /** Extra variables for the chat template, such as `enable_thinking`. */
  chatTemplateKwargs?: Record<string, unknown>;
  /** The model goes on with the last message, in place of starting a new one. */
  continueFinalMessage?: boolean;
}

/** A reply, or the part of one that has arrived since the last update. */
export interface ReplyParts {
  /** The answer, without reasoning and tool calls. */
  text: string;
  reasoning?: string;
  /** A call arrives whole, once it is known to be well formed. */
  toolCalls?: ToolCall[];
}
