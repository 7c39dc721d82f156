import { ApiError } from "../api-error.ts";
import { LIMITS } from "../limits.ts";

const QUOTE = 0x22;
const COMMA = 0x2c;
const COLON = 0x3a;
const BACKSLASH = 0x5c;
const OPEN_ARRAY = 0x5b;
const CLOSE_ARRAY = 0x5d;
const OPEN_OBJECT = 0x7b;
const CLOSE_OBJECT = 0x7d;

const LOGIT_BIAS = Buffer.from('"logit_bias"');

const tooLarge = (what: string) => new ApiError("too-large", `${what}, which is the limit. Split the request.`);

/**
 * Refuses a JSON body that would take too long to parse and check. `JSON.parse` cannot be interrupted, so the counting
 * has to come first. The syntax is left to the parser.
 */
export class JsonScanner {
  readonly #bytes: Buffer;
  /** For each open array or object, the fields so far and their limit. */
  readonly #open: { fields: number; limit: number }[] = [];
  #position = 0;
  #inString = false;
  #lastStringStart = 0;
  #structure = 0;
  #commas = 0;

  constructor(bytes: Buffer) {
    this.#bytes = bytes;
  }

  /** Continues up to the offset `end`. Throws an `ApiError` if a limit is passed. */
  scanTo(end: number): void {
    const bytes = this.#bytes;
    let at = this.#position;
    let inString = this.#inString;
    for (; at < end; at++) {
      const byte = bytes[at];
      if (inString) {
        if (byte === BACKSLASH) at++;
        else if (byte === QUOTE) inString = false;
      } else if (byte === COMMA) {
        this.#commas++;
      } else if (byte === QUOTE) {
        inString = true;
        this.#lastStringStart = at;
        this.#structure++;
      } else if (byte === COLON) {
        this.#countField();
      } else if (byte === OPEN_ARRAY || byte === OPEN_OBJECT) {
        this.#enter();
      } else if (byte === CLOSE_ARRAY || byte === CLOSE_OBJECT) {
        this.#open.pop();
      }
    }
    this.#position = at;
    this.#inString = inString;
    if (this.#commas >= LIMITS.bodyValues) throw tooLarge(`The body has more than ${LIMITS.bodyValues} values`);
    if (this.#structure > LIMITS.bodyObjects) {
      throw tooLarge(`The body has more than ${LIMITS.bodyObjects} strings, arrays and objects`);
    }
  }

  #enter(): void {
    if (this.#open.length === LIMITS.bodyDepth) {
      throw new ApiError(
        "invalid",
        `The body's arrays and objects nest more than ${LIMITS.bodyDepth} deep, which is the limit.`,
      );
    }
    this.#structure++;
    const isLogitBias = LOGIT_BIAS.every((byte, index) => this.#bytes[this.#lastStringStart + index] === byte);
    this.#open.push({ fields: 0, limit: isLogitBias ? LIMITS.logitBiases : LIMITS.objectFields });
  }

  #countField(): void {
    const object = this.#open.at(-1);
    if (!object || ++object.fields <= object.limit) return;
    const name = object.limit === LIMITS.logitBiases ? "logit_bias" : "An object in the body";
    throw new ApiError("too-large", `${name} has more than ${object.limit} fields, which is the limit.`);
  }
}
