// Checks tool calls and JSON answers against their schemas. It runs on the main thread, which times nothing.
import type { ValidateFunction } from "ajv";
import { isObject, parsedJson } from "../../json.ts";
import type { SchemaCheck, ServerFacts } from "../record.ts";
import { printable } from "../words.ts";
import type { Output } from "./output.ts";
import type { Expected } from "./protocol.ts";

/** A tool call's arguments or a JSON answer, or else a fault that needs no schema to see. */
export type Candidate = { json: string; schema: unknown; mayBeCut: boolean } | { problem: string; mayBeCut: boolean };

export type UncheckedOutput = Partial<Record<"toolCalls" | "jsonAnswers", Candidate[]>>;

/** Ajv keeps all that it has compiled, so it is replaced after this many schemas. */
const MOST_SCHEMAS = 1000;
const LONGEST_PROBLEM = 200;

/** What there is to check in a completed reply. `isCut` says that it reached its limit. */
export function listUnchecked(
  { calls, answer }: Output,
  expected: Expected,
  isCut: boolean,
): UncheckedOutput | undefined {
  const { tools = [], needsCall, answerSchema } = expected;
  if (calls.length > 0) {
    const toolCalls = calls.map(({ name, arguments: json }, at) => {
      const tool = tools.find((each) => each.name === name);
      const mayBeCut = isCut && at === calls.length - 1;
      if (!tool)
        return { problem: "it calls a tool that the request does not have", mayBeCut: mayBeCut && json === "" };
      return { json: json || "{}", schema: tool.schema, mayBeCut };
    });
    return { toolCalls };
  }
  if (needsCall)
    return { toolCalls: [{ problem: "no tool was called, though tool_choice requires one", mayBeCut: isCut }] };
  return answerSchema ? { jsonAnswers: [{ json: answer, schema: answerSchema, mayBeCut: isCut }] } : undefined;
}

async function loadCompiler() {
  const [{ Ajv }, { Ajv2020 }, formats] = await Promise.all([
    import("ajv"),
    import("ajv/dist/2020.js"),
    import("ajv-formats"),
  ]);
  const options = { strict: false, validateSchema: false, addUsedSchema: false, logger: false } as const;
  const create = () => {
    const [draft7, latest] = [new Ajv(options), new Ajv2020(options)].map((ajv) => formats.default.default(ajv));
    return { draft7, latest, compiled: new Map<string, ValidateFunction | undefined>() };
  };
  let state = create();
  /** Undefined for a schema that can't be compiled. */
  return (schema: object): ValidateFunction | undefined => {
    const key = JSON.stringify(schema);
    if (state.compiled.has(key)) return state.compiled.get(key);
    if (state.compiled.size >= MOST_SCHEMAS) state = create();
    let validate: ValidateFunction | undefined;
    try {
      const ajv = /draft-0/.test(Object(schema).$schema) ? state.draft7 : state.latest;
      validate = ajv?.compile({ ...schema, $async: false });
    } catch {
      // The server took the schema, so this is no fault of its output.
    }
    state.compiled.set(key, validate);
    return validate;
  };
}

let compiler: ReturnType<typeof loadCompiler> | undefined;

async function judge(candidate: Candidate): Promise<"matched" | "cutOff" | "unchecked" | { problem: string }> {
  if ("problem" in candidate) return candidate.mayBeCut ? "cutOff" : candidate;
  const { json, schema, mayBeCut } = candidate;
  const value = parsedJson(json);
  if (value === undefined) return mayBeCut ? "cutOff" : { problem: "it is not JSON" };
  if (!isObject(schema)) return "matched";
  compiler ??= loadCompiler();
  const validate = (await compiler)(schema);
  if (!validate) return "unchecked";
  if (validate(value)) return "matched";
  // A server may close a call that the limit cut, which then lacks its last arguments.
  const { keyword, schemaPath, message } = validate.errors?.[0] ?? {};
  if (mayBeCut && keyword === "required") return "cutOff";
  // The path within the output could hold the output's own keys.
  return { problem: printable(`${message} (${schemaPath})`, LONGEST_PROBLEM) };
}

async function tally(candidates: Candidate[]): Promise<SchemaCheck> {
  const check: SchemaCheck = { matched: 0, mismatched: 0 };
  for (const candidate of candidates) {
    const verdict = await judge(candidate);
    if (typeof verdict === "string") check[verdict] = (check[verdict] ?? 0) + 1;
    else {
      check.mismatched++;
      check.problem ??= verdict.problem;
    }
  }
  return check;
}

export async function checkOutput({
  toolCalls,
  jsonAnswers,
}: UncheckedOutput): Promise<Pick<ServerFacts, "toolCalls" | "jsonAnswers">> {
  return { toolCalls: toolCalls && (await tally(toolCalls)), jsonAnswers: jsonAnswers && (await tally(jsonAnswers)) };
}
