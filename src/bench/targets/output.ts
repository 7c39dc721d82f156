import type { Message } from "../datasets/conversation.ts";
import type { ServerFacts } from "../record.ts";
import type { CallDelta } from "./protocol.ts";

export interface ToolCall {
  id: string;
  name: string;
  arguments: string;
  /** When its last piece arrived. */
  endMs: number;
}

const [THINK, END_THINK] = ["<think>", "</think>"];

/** Sorts a response's text into reasoning, answer and tool calls, and notes when each came. */
export class Output {
  /** Empty unless the text is kept. */
  answer = "";
  readonly calls: ToolCall[] = [];
  #keepsAnswer: boolean;
  #callAt: Map<unknown, ToolCall> | undefined;
  #firstAnswerMs: number | undefined;
  #pieces = 0;
  #characters = 0;
  #reasoningPieces = 0;
  #reasoningCharacters = 0;
  /** A server with no reasoning parser leaves the tags in the content. False once none can come. */
  #watchesTags = true;
  /** The first characters of the content, after any blanks. */
  #head = "";
  /** The end of the content, if a tag may have begun in it. */
  #tail = "";

  constructor(keepsAnswer: boolean) {
    this.#keepsAnswer = keepsAnswer;
  }

  keepAnswer(): void {
    this.#keepsAnswer = true;
  }

  addReasoning(text: string): void {
    this.#count(text);
    this.#reasoningPieces++;
    this.#reasoningCharacters += text.length;
    this.#watchesTags = false;
  }

  addContent(text: string, atMs: number): void {
    this.#count(text);
    const answer = this.#watchesTags ? this.#afterReasoning(text) : text;
    if (this.#firstAnswerMs === undefined && answer.trim() !== "") this.#firstAnswerMs = atMs;
    // Blanks only set an answer apart from its reasoning.
    const followsReasoning = this.answer === "" && this.#reasoningPieces > 0;
    if (this.#keepsAnswer) this.answer += followsReasoning ? answer.trimStart() : answer;
  }

  /** Returns the text that the delta adds to its call. */
  addCall({ index, id = "", name = "", arguments: given = "", isWhole }: CallDelta, atMs: number): string {
    this.#callAt ??= new Map();
    let call = this.#callAt.get(index);
    // Some servers give every call the same index, or none.
    if (!call || (!isWhole && name !== "" && call.name !== "" && id !== "" && id !== call.id)) {
      call = { id, name: "", arguments: "", endMs: atMs };
      this.#callAt.set(index, call);
      this.calls.push(call);
    }
    const newName = name === call.name ? "" : name;
    const newArguments = isWhole && call.arguments !== "" ? "" : given;
    if (newName + newArguments === "") return "";
    Object.assign(call, { name: call.name + newName, arguments: call.arguments + newArguments, endMs: atMs });
    this.#count(newName + newArguments);
    this.#firstAnswerMs ??= atMs;
    return newName + newArguments;
  }

  /** Call once the response is over. */
  close(): void {
    if (this.#watchesTags && this.#head.startsWith(THINK)) this.#takeAllAsReasoning(0);
  }

  /** The assistant's turn in a chat, where it is more than the answer. */
  message(): Message | undefined {
    if (this.calls.length === 0) return undefined;
    const tool_calls = this.calls.map(({ id, name, arguments: given }, at) => ({
      id: id || `call_${at}`,
      type: "function",
      function: { name, arguments: given || "{}" },
    }));
    return { role: "assistant", content: this.answer || null, tool_calls };
  }

  /** Undefined unless reasoning arrived. */
  firstAnswerMs(): ServerFacts["firstAnswerMs"] {
    return this.#reasoningPieces > 0 ? (this.#firstAnswerMs ?? null) : undefined;
  }

  /** Estimates how many of `tokens` were reasoning: by deltas where each is about a token, or else by length. */
  countReasoning(tokens: number, isBundled: boolean): number | undefined {
    if (this.#reasoningPieces === 0) return undefined;
    const share = isBundled ? this.#reasoningCharacters / this.#characters : this.#reasoningPieces / this.#pieces;
    return Math.round(share * tokens);
  }

  #count(text: string): void {
    this.#pieces++;
    this.#characters += text.length;
  }

  /**
   * Content is taken for the answer until a closing tag shows that it was reasoning. There may be no opening tag, since
   * some chat templates put it in the prompt.
   */
  #afterReasoning(text: string): string {
    if (this.#head.length < THINK.length) this.#head = (this.#head + text).trimStart().slice(0, THINK.length);
    if (this.#tail === "" && !text.includes("<")) return text;
    const seen = this.#tail + text;
    const [start, end] = [seen.indexOf(THINK), seen.indexOf(END_THINK)];
    const tail = seen.slice(1 - END_THINK.length);
    this.#tail = tail.includes("<") ? tail : "";
    // An answer that opens the tag after other text only writes about it.
    if (start >= 0 && (end < 0 || start < end) && this.#head !== THINK) this.#watchesTags = false;
    if (end < 0 || !this.#watchesTags) return text;
    const answer = seen.slice(end + END_THINK.length);
    this.#takeAllAsReasoning(answer.length);
    return answer;
  }

  #takeAllAsReasoning(answerCharacters: number): void {
    this.#watchesTags = false;
    this.#reasoningPieces = Math.max(1, this.#pieces - Math.sign(answerCharacters));
    this.#reasoningCharacters = this.#characters - answerCharacters;
    this.#firstAnswerMs = undefined;
    this.answer = "";
  }
}
