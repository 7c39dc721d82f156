import { FieldError, type RequestField } from "../engine/field-error.ts";
import { flagName } from "../engine/options.ts";
import { InputError, messageOf } from "../errors.ts";

export const HTTP_STATUS = {
  invalid: 400,
  unauthorized: 401,
  "not-found": 404,
  "too-large": 413,
  overloaded: 429,
  /** The client disconnected, so this status is never sent. */
  cancelled: 499,
  failed: 500,
  unavailable: 503,
};

export type ApiErrorKind = keyof typeof HTTP_STATUS;

/** An error for a client, before or during its response. Each protocol formats it in its own way. */
export class ApiError extends Error {
  override readonly name = "ApiError";
  readonly kind: ApiErrorKind;
  /** The request's field at fault, as its protocol spells it. */
  readonly field: string | undefined;

  constructor(kind: ApiErrorKind, message: string, field?: string) {
    super(message);
    this.kind = kind;
    this.field = field;
  }
}

/** The message is the field's name, followed by `problem`. */
export const invalidParam = (field: string, problem: string) => new ApiError("invalid", `${field} ${problem}.`, field);

export function checkSize(field: string, size: number, unit: string, limit: number): void {
  if (size > limit) throw invalidParam(field, `has ${size} ${unit}, and the limit is ${limit}`);
}

export const clientDisconnected = () => new ApiError("cancelled", "The client disconnected.");

/** A protocol's names for the engine's fields, where they are not simply the snake case of the library's. */
export type FieldNames = Partial<Record<RequestField, string>>;

const snakeCase = (name: string) => name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`);

/** Classifies any error. An engine error that names fields gets the protocol's spelling of them. */
export function toApiError(error: unknown, names: FieldNames = {}): ApiError {
  if (error instanceof ApiError) return error;
  if (error instanceof FieldError) {
    const field = (name: RequestField) => names[name] ?? snakeCase(name);
    const message = error.render({ field, option: (name) => `the server's ${flagName(name)}` });
    return new ApiError("invalid", message, error.field && field(error.field) + error.path);
  }
  return new ApiError(error instanceof InputError ? "invalid" : "failed", messageOf(error));
}
