import { type Api, isPooling } from "../apis.ts";
import { counted, grouped, listed, listSome, printable, type Row } from "../words.ts";
import { type Conversation, DEFAULT_OUTPUT_TOKENS, type Part, type Turn } from "./conversation.ts";
import { type Field, isBlank, looksLikeLoad, plainName } from "./fields.ts";
import { holdsMedia } from "./image-parts.ts";
import { isRequestField } from "./request-fields.ts";

const OUTPUTS = {
  stated: "the record's own limit",
  answered: "as long as the record's answer",
  neither: `${DEFAULT_OUTPUT_TOKENS} tokens`,
};
/** Bounds the memory and the output for a file whose records all have different keys. */
const MOST_LABELS = 20;
const MOST_MODELS = 10_000;

/** A request without these is other work. They are left unread only if their values are not JSON of the right type. */
const ESSENTIAL_FIELDS = ["tools", "responseformat"];

const isEmpty = (value: unknown) => isBlank(value) || (Array.isArray(value) && value.length === 0);
const quote = (name: string) => `"${printable(name, 40)}"`;
const quoted = (names: Iterable<string>) => listed([...names].map(quote));

/** What a file's prompts will make as requests. */
export class PromptSummary {
  readonly apis = new Set<Api>();
  readonly models = new Set<string>();
  hasDelays = false;
  hasImages = false;
  /** Rows that follow an earlier one of their session. */
  laterRows = 0;
  readonly #labels = new Set<string>();
  /** Unused fields that look as if they shape the load. */
  readonly #ignored = new Set<string>();
  readonly #unsentMedia = new Set<string>();
  readonly #unreadable = new Set<string>();
  readonly #outputs = { stated: 0, answered: 0, neither: 0 };
  #withHistory = 0;
  #multiTurn = 0;
  #mostTurns = 0;
  #times: { spanMs: number } | { field: string; untimed: number } | undefined;

  add({ history, turns, api, fields, delayAfterMs }: Conversation, isLaterRow: boolean): void {
    const [{ answer, outputTokens, delayMs }] = turns;
    if (api) this.apis.add(api);
    if (typeof fields?.model === "string" && this.models.size < MOST_MODELS) this.models.add(fields.model);
    if (outputTokens !== undefined) this.#outputs.stated++;
    else if (!isPooling(api)) this.#outputs[answer === undefined ? "neither" : "answered"]++;
    this.hasImages ||= hasImagePart(history) || turns.some(({ prompt }) => hasImagePart(prompt));
    if (history.length > 0) this.#withHistory++;
    if (turns.length > 1) this.#multiTurn++;
    this.#mostTurns = Math.max(this.#mostTurns, turns.length);
    if (isLaterRow) this.laterRows++;
    else if (delayMs) this.#ignored.add("a first turn's delay");
    this.hasDelays ||= Boolean(delayAfterMs) || turns.some((turn, at) => (at > 0 || isLaterRow) && turn.delayMs);
  }

  /** `isRequest` says that the record is a request body, where an unknown field is more likely a server's own. */
  addUnused(fields: Field[], isRequest: boolean): void {
    for (const field of fields) {
      const kind = isEmpty(field[1]) ? undefined : this.#findKind(field, isRequest);
      if (kind && kind.size < MOST_LABELS) kind.add(field[0]);
    }
  }

  #findKind(field: Field, isRequest: boolean): Set<string> {
    const [name] = field;
    if (holdsMedia(field)) return this.#unsentMedia;
    if (ESSENTIAL_FIELDS.includes(plainName(name))) return this.#unreadable;
    const mayBeOption = isRequestField(name) || (isRequest && !/(^|_)id$/i.test(name));
    return mayBeOption || looksLikeLoad(name) ? this.#ignored : this.#labels;
  }

  replayTimes(spanMs: number): void {
    this.#times = { spanMs };
  }

  /** The times are not replayed: `untimed` conversations lack one, or if none does, they are labels. */
  leaveTimes(field: string, untimed: number): void {
    this.#times = { field, untimed };
  }

  /** What the file seems to ask for, and a run does not do. */
  notices(name: string): string[] {
    const notices: string[] = [];
    if (this.#ignored.size > 0) notices.push(`Not used in ${name}: ${quoted(this.#ignored)}.`);
    if (this.#times && "field" in this.#times && this.#times.untimed === 0) {
      notices.push(
        `"${this.#times.field}" in ${name} holds dates, which are not replayed. To replay them, add --time-unit.`,
      );
    }
    return notices;
  }

  /** How every run departs from the file. */
  changes(): string[] {
    const changes: string[] = [];
    if (this.#unsentMedia.size > 0) changes.push(`The media in ${quoted(this.#unsentMedia)} are not sent.`);
    if (this.#unreadable.size > 0)
      changes.push(`${quoted(this.#unreadable)} can't be read as JSON, and can't be sent.`);
    if (this.#times && "field" in this.#times && this.#times.untimed > 0) {
      const { field, untimed } = this.#times;
      changes.push(`"${field}" is missing or unreadable in ${counted(untimed, "record")}, so no times are replayed.`);
    }
    return changes;
  }

  rows(): Row[] {
    const kinds = (Object.keys(OUTPUTS) as (keyof typeof OUTPUTS)[]).filter((kind) => this.#outputs[kind] > 0);
    const outputs = kinds.map(
      (kind) => OUTPUTS[kind] + (kinds.length > 1 ? ` in ${grouped(this.#outputs[kind])}` : ""),
    );
    const turns = `up to ${this.#mostTurns}, with more than one in ${counted(this.#multiTurn, "record")}`;
    const spanS = this.#times && "spanMs" in this.#times && grouped(this.#times.spanMs / 1000, 1);
    const unused = [...this.#ignored, ...this.#unsentMedia, ...this.#unreadable, ...this.#labels];
    const history = `a system or earlier message goes before the prompt in ${counted(this.#withHistory, "record")}`;
    const rows: [string, string | false | undefined][] = [
      ["APIs", [...this.apis].join(", ")],
      ["Models", listSome([...this.models].map(quote), MOST_LABELS)],
      ["Output", outputs.join("; ")],
      ["History", this.#withHistory > 0 && history],
      ["Turns", this.#multiTurn > 0 && `${turns}; --turns sends more than the first`],
      [
        "Sessions",
        this.laterRows > 0 && `an earlier row of the same session goes before ${counted(this.laterRows, "row")}`,
      ],
      ["Arrivals", spanS && `over ${spanS} s; --speed scales that`],
      ["Delays", this.hasDelays && "later turns wait for their recorded think time"],
      ["Unused", quoted(unused)],
    ];
    return rows.filter((row): row is Row => Boolean(row[1]));
  }
}

function hasImagePart(prompt: Turn["prompt"]): boolean {
  const isImage = ({ type }: Part) => type === "image_url";
  return Array.isArray(prompt) && prompt.some(({ content }) => Array.isArray(content) && content.some(isImage));
}
