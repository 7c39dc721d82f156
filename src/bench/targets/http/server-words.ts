import { messageOf } from "../../../errors.ts";
import { isObject, parsedJson } from "../../../json.ts";

/** The message of an error body or event, in any of the shapes that servers give them. Undefined for other JSON. */
export function errorIn(json: unknown): string | undefined {
  if (!isObject(json)) return undefined;
  const { error, object } = json;
  return error || object === "error" ? wordsIn(error || json) : undefined;
}

function wordsIn(value: unknown): string {
  if (typeof value === "string") return value;
  const { message, detail } = Object(value);
  const words = message || detail;
  return typeof words === "string" ? words : JSON.stringify(words || value);
}

/** What the server said in `body`, which is known to be an error. Triton frames some as an event. */
export function serverWords(body: string): string {
  const json = parsedJson(body.replace(/^data:/, ""));
  return json === undefined ? body.trim() : (errorIn(json) ?? wordsIn(json));
}

/** The reason beneath a network error. A name with several addresses gives one error for each. */
export function networkWords(error: unknown): string {
  const { cause, errors, reason } = Object(error);
  if (cause ?? errors?.[0]) return networkWords(cause ?? errors[0]);
  return (typeof reason === "string" && reason) || messageOf(error) || "the connection was closed";
}
