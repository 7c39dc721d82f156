// Which API each request goes to, and whether the target can carry the workload.
import { InputError } from "../../errors.ts";
import type { Api } from "../apis.ts";
import { apiOf, isPooling, ROUTE_OF } from "../apis.ts";
import { listSome, printable } from "../words.ts";
import type { WorkloadUses } from "../workload/types.ts";
import type { Endpoint, Server } from "./protocol.ts";

export interface Routing {
  /** Where a record goes that names no API. */
  api: Api;
  /** The user chose `api`, or the dataset's own failed. Chat and completions records are then respelled for it. */
  isNamed: boolean;
}

/** The parts of a message that survive being flattened into one text. */
const TEXT_PARTS = ["text", "input_text", "output_text", "tool_calls"];
/** The other parts that a chat record may have on each API: those that are respelled, and the API's own. */
const RESPELLED_PARTS: Partial<Record<Api, string[]>> = {
  responses: ["image_url", "file", "input_image", "input_file"],
  messages: ["image_url", "image", "document", "tool_use", "tool_result", "thinking", "redacted_thinking"],
};
const MOST_LISTED = 8;

const isPortable = (api: Api) => api === "chat" || api === "completions";

function list(names: string[]): string {
  const safe = names.map((name) => printable(name, 80));
  return listSome(safe, MOST_LISTED);
}

export function apiFor(written: Api | undefined, { api, isNamed }: Routing): Api {
  return written === undefined || (isNamed && isPortable(written) && !isPooling(api)) ? api : written;
}

/** The APIs that a run sends to, given those that its records name. Empty for Triton and MII. */
export function listApis({ protocol, isNamed = true }: Server, written: Api[]): Api[] {
  const api = apiOf(protocol);
  if (api === undefined) return [];
  return written.length === 0 ? [api] : [...new Set(written.map((each) => apiFor(each, { api, isNamed })))];
}

/** Refuses a choice of API that no record would go to. */
export function checkRouting(server: Server, written: Api[]): void {
  const chosen = apiOf(server.protocol);
  if (chosen === undefined || listApis(server, written).includes(chosen)) return;
  throw new InputError(
    `The dataset's records are requests for ${list(written.map((api) => `/${ROUTE_OF[api]}`))}, which can't be sent as ` +
      `${server.protocol}. Drop --protocol, and give --url without a route.`,
  );
}

function refuseParts(lost: string[], target: string): void {
  if (lost.length === 0) return;
  throw new InputError(
    `The dataset has parts of type ${list(lost)}, which ${target} can't take. ` +
      "Use llmbench stress with --protocol openai-chat.",
  );
}

const nonTextParts = ({ parts }: WorkloadUses) => parts.filter((type) => !TEXT_PARTS.includes(type));

/**
 * For a target that takes one text and none of a record's fields: Triton, MII or the in-process engine. Refuses what
 * would be another kind of work, and returns the changes.
 */
export function checkTextTarget(uses: WorkloadUses, target: string): string[] {
  const foreign = uses.apis.filter((api) => !isPortable(api));
  if (foreign.length > 0) {
    throw new InputError(
      `The dataset has requests for ${list(foreign.map((api) => `/${ROUTE_OF[api]}`))}, and ${target} has no such ` +
        "route. Use llmbench stress on a server that has.",
    );
  }
  refuseParts(nonTextParts(uses), target);
  const lost = uses.fields.filter((name) => name !== "model" || uses.models.length > 1);
  return lost.length > 0 ? [`The records' ${list(lost)} were left out, as ${target} is sent only their text.`] : [];
}

/** Ollama takes a name without its `:latest`, and Anthropic one without its date. */
const isListed = (model: string, listed: string[]) =>
  listed.some((id) => id === model || id.replace(/(:latest|-\d{8})$/, "") === model);

/** Refuses a workload that the server can't carry, and returns the changes that it makes to every request. */
export function checkWorkload(uses: WorkloadUses, server: Server, endpoint: Endpoint): string[] {
  const api = apiOf(server.protocol);
  if (api === undefined) return checkTextTarget(uses, `--protocol ${server.protocol}`);
  if (server.isNamed !== false && uses.apis.every(isPortable) && !isPooling(api) && api !== "chat") {
    const lost = nonTextParts(uses).filter((type) => !RESPELLED_PARTS[api]?.includes(type));
    refuseParts(lost, `--protocol ${server.protocol}`);
  }
  if (endpoint.model !== undefined)
    return uses.models.length > 1 ? [`--model replaced the records' own models: ${list(uses.models)}.`] : [];
  const { models = [] } = server;
  // Some servers answer any name with their one model, so a request would not show the mistake.
  const unknown = uses.models.filter((model) => !isListed(model, models));
  if (models.length === 0 || unknown.length === 0) return [];
  throw new InputError(
    `The dataset's records name the model ${list(unknown)}, but the server lists only ${list(models)}. ` +
      "Load what is missing, or send every record to one model with --model.",
  );
}
