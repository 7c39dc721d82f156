// The conversations that a run has drawn from a file, with what is known of them as a whole.
import { createHash } from "node:crypto";
import type { Api } from "../apis.ts";
import type { Message } from "../datasets/conversation.ts";
import { isSystem } from "../datasets/messages.ts";
import { partsIn } from "./images.ts";
import { PrefixIndex, type Prompt } from "./prefix-index.ts";
import { estimateTokens, findSystemField, type Piece, piecesIn, toolsText, toStableJson } from "./prompt-text.ts";
import { append, type SharedList, valueAt } from "./shared-list.ts";
import { computeFingerprint } from "./spec.ts";
import type { TurnSpec, WorkloadUses } from "./types.ts";

/** In the order that a server reads it. Each model, LoRA adapters included, has a cache of its own. */
function toCachedPrompt({ content, fields, api }: TurnSpec, isChat: boolean): Prompt & { openings?: Piece[][] } {
  const cache = { mark: JSON.stringify([fields?.model, fields?.cache_salt]) };
  if (content instanceof Int32Array) return { head: [], body: content };
  if (typeof content !== "string" && !Array.isArray(content)) {
    return { head: [{ mark: JSON.stringify(content) }], body: [] };
  }
  const messages = typeof content === "string" ? [{ ...(isChat && { role: "user" }), content }] : content;
  const leading = messages[0] && isSystem(messages[0]) ? 1 : 0;
  const system = [...piecesIn([fields?.[findSystemField(api) ?? ""], messages.slice(0, leading)])];
  const rest = [...piecesIn(messages.slice(leading))];
  // Templates differ in whether the tools or the system prompt come first, so neither counts without the other.
  const tools = toolsText(fields);
  if (!tools) return { head: [cache], body: [...system, ...rest] };
  return {
    head: [cache, tools, ...system],
    body: rest,
    openings: [
      [cache, tools],
      [cache, ...system],
    ],
  };
}

/** Text and plain messages are hashed as they always were, so that saved results still compare with new ones. */
function fingerprintParts({ content, outputTokens, inputTokens: _, cacheableTokens: __, ...rest }: TurnSpec) {
  const messageParts = ({ role, content: said, ...others }: Message, at: number, { length }: Message[]) => [
    ...(role === "user" && at === length - 1 ? [] : [typeof role === "string" ? role : toStableJson(role ?? null)]),
    typeof said === "string" ? said : toStableJson(said ?? null),
    ...(Object.keys(others).length > 0 ? [toStableJson(others)] : []),
  ];
  const isPlain = typeof content === "string" || content instanceof Int32Array;
  return [
    ...(isPlain ? [content] : Array.isArray(content) ? content.flatMap(messageParts) : [toStableJson(content)]),
    `${outputTokens}`,
    ...(Object.keys(rest).length > 0 ? [toStableJson(rest)] : []),
  ];
}

export class Sample {
  readonly turns: SharedList<TurnSpec> = { chunks: [], places: [] };
  /** Where each conversation starts in `turns`, and then where the last one ends. */
  readonly starts = [0];
  readonly #isChat: boolean;
  readonly #prefixes = new PrefixIndex();
  readonly #firstPrompts = new Set<number>();
  readonly #images = new Set<string>();
  readonly #tokens = { all: 0, mostCacheable: 0 };
  readonly #uses = {
    apis: new Set<Api>(),
    fields: new Set<string>(),
    parts: new Set<string>(),
    models: new Set<string>(),
  };

  constructor(isChat: boolean) {
    this.#isChat = isChat;
  }

  get size(): number {
    return this.starts.length - 1;
  }

  /** How many different first prompts there are. */
  get distinct(): number {
    return this.#firstPrompts.size;
  }

  /** The most that a cache could hit on, as a share of the tokens, leaving aside those that a later turn sends again. */
  get mostCacheableShare(): number {
    return this.#tokens.mostCacheable / (this.#tokens.all || 1);
  }

  get uses(): WorkloadUses {
    const { apis, fields, parts, models } = this.#uses;
    return { apis: [...apis], fields: [...fields], parts: [...parts], models: [...models] };
  }

  add(turnSpecs: TurnSpec[]): void {
    for (const [at, turnSpec] of turnSpecs.entries()) {
      this.#noteUses(turnSpec);
      if (at === 0 || turnSpec.standsAlone) {
        const { openings = [], ...prompt } = toCachedPrompt(turnSpec, this.#isChat);
        const { share, hash } = this.#prefixes.add(prompt);
        if (at === 0) this.#firstPrompts.add(hash);
        if (turnSpec.outputTokens > 0) turnSpec.cacheableTokens = Math.floor(share * turnSpec.inputTokens + 1e-6);
        this.#tokens.all += turnSpec.inputTokens;
        this.#tokens.mostCacheable += Math.max(
          turnSpec.cacheableTokens ?? 0,
          ...openings.map((opening) => this.#countShared(opening)),
          // An image has no count here, but is most of its prompt.
          this.#repeatsImage(turnSpec) ? turnSpec.inputTokens : 0,
        );
      }
      append(this.turns, turnSpec);
    }
    this.starts.push((this.starts.at(-1) as number) + turnSpecs.length);
  }

  /** For a run of `count` conversations. */
  fingerprint(count: number): string {
    const { turns, starts } = this;
    function* parts() {
      yield `${count}`;
      for (let at = 0; at < (starts.at(-1) as number); at++) yield* fingerprintParts(valueAt(turns, at));
    }
    return computeFingerprint(parts());
  }

  /** Of the tools or the system prompt, either of which a template may put first. */
  #countShared(opening: Piece[]): number {
    const text = opening.filter((piece) => typeof piece === "string").join("");
    return this.#prefixes.add({ head: [{ mark: "opening" }], body: opening }).share * estimateTokens(text);
  }

  /** A prefix that covers any of a prompt's images covers its first. */
  #repeatsImage({ content }: TurnSpec): boolean {
    const image = partsIn(content).find(({ type }) => type.includes("image"));
    if (!image) return false;
    const { size } = this.#images;
    return this.#images.add(createHash("sha1").update(JSON.stringify(image)).digest("base64")).size === size;
  }

  #noteUses({ content, fields = {}, api }: TurnSpec): void {
    const uses = this.#uses;
    if (api) uses.apis.add(api);
    for (const name of Object.keys(fields)) uses.fields.add(name);
    if (typeof fields.model === "string") uses.models.add(fields.model);
    for (const message of Array.isArray(content) ? content : []) {
      if (message.tool_calls) uses.parts.add("tool_calls");
      for (const { type } of Array.isArray(message.content) ? message.content : []) uses.parts.add(type);
    }
  }
}
