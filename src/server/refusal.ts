import { FieldError, type RequestField } from "../engine/field-error.ts";
import { flagName } from "../engine/options.ts";
import { InputError, messageOf } from "../errors.ts";

export const HTTP_STATUS = {
  invalid: 400,
  unauthorized: 401,
  "not-found": 404,
  "too-large": 413,
  overloaded: 429,
  /** The client left, so nobody hears of it. */
  cancelled: 499,
  failed: 500,
  unavailable: 503,
};

export type RefusalKind = keyof typeof HTTP_STATUS;

/** Why a request gets no answer, or no more of one. Each protocol puts it in its own error shape. */
export class Refusal extends Error {
  override readonly name = "Refusal";
  readonly kind: RefusalKind;
  /** The request's field at fault, as its protocol spells it. */
  readonly field: string | undefined;

  constructor(kind: RefusalKind, message: string, field?: string) {
    super(message);
    this.kind = kind;
    this.field = field;
  }
}

/** `fault` follows the field's name. */
export const invalid = (field: string, fault: string) => new Refusal("invalid", `${field} ${fault}.`, field);

export function checkSize(field: string, size: number, unit: string, limit: number): void {
  if (size > limit) throw invalid(field, `has ${size} ${unit}, and the limit is ${limit}`);
}

export const clientLeft = () => new Refusal("cancelled", "The client left.");

/** A protocol's names for the engine's fields, where they are not simply the snake case of the library's. */
export type FieldNames = Partial<Record<RequestField, string>>;

const snakeCase = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

/** Classifies any error. An engine error that names fields gets the protocol's spelling of them. */
export function refusalOf(error: unknown, names: FieldNames = {}): Refusal {
  if (error instanceof Refusal) return error;
  if (error instanceof FieldError) {
    const field = (name: RequestField) => names[name] ?? snakeCase(name);
    const message = error.render({ field, option: (name) => `the server's ${flagName(name)}` });
    return new Refusal("invalid", message, error.field && field(error.field));
  }
  return new Refusal(error instanceof InputError ? "invalid" : "failed", messageOf(error));
}
