import type { ResponseListener } from "../protocol.ts";

/** The first element of a response's output, by name. */
export type Outputs = (name: string) => unknown;

/** vLLM's backend sends Python's None as text. */
const UNFINISHED = ["", "None", "not_finished"];
const CUT_SHORT = ["abort", "error", "cancelled", "timeout"];

/** Reads the responses to the request that had these fields. */
export function responseReader(
  fields: Record<string, unknown>,
  listener: ResponseListener,
): (outputs: Outputs) => void {
  // An unstreamed answer starts with the prompt, where the model could not be told to leave it out.
  const bare =
    fields.stream ||
    fields.streaming ||
    Object.keys(fields).some((name) => name.includes("exclude_input") && fields[name]);
  let echo = bare ? "" : String(fields.text_input);
  let outputTokens: number | undefined;
  return (outputs) => {
    const text = outputs("text_output") ?? undefined;
    if (text !== undefined && typeof text !== "string") throw new Error("text_output is not text.");
    // Each response counts its own tokens.
    const output = outputs("num_output_tokens");
    if (typeof output === "number") outputTokens = (outputTokens ?? 0) + output;
    listener.usage({ input: outputs("num_input_tokens"), output: outputTokens });

    const reason = outputs("finish_reason");
    const isFinished = typeof reason === "string" && !UNFINISHED.includes(reason);
    const generated = text?.startsWith(echo) ? text.slice(echo.length) : text;
    if (generated || (generated === "" && !isFinished)) listener.text(generated);
    echo = "";
    if (!isFinished) return;
    if (CUT_SHORT.includes(reason)) listener.fail("server", `The answer ended with the finish reason "${reason}".`);
    else listener.finish(reason);
  };
}
