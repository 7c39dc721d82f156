// Which program a server is, and its version.
import { InputError } from "../../../errors.ts";
import type { Generation, Probe } from "../protocol.ts";

export interface ListedModel {
  id: string;
  owned_by?: unknown;
  max_model_len?: unknown;
  meta?: { n_ctx?: unknown };
}

/** Server software by the `owned_by` of its model list. TGI repeats the model's id there. */
const SOFTWARE = new Map([
  ["vllm", "vllm"],
  ["sglang", "sglang"],
  ["lmdeploy", "lmdeploy"],
  ["llamacpp", "llama.cpp"],
  ["library", "ollama"],
  ["tensorrt_llm", "trtllm"],
  ["llmbench", "llmbench"],
]);
/** The page that gives each program's version, and its field there. */
const VERSION_PAGES: Record<string, [path: string, field: string]> = {
  vllm: ["version", "version"],
  trtllm: ["version", "version"],
  llmbench: ["version", "version"],
  sglang: ["get_server_info", "version"],
  "llama.cpp": ["props", "build_info"],
  ollama: ["api/version", "version"],
  tgi: ["info", "version"],
};
const IGNORE_STOP_TOKEN_IDS = ["llama.cpp", "ollama", "tgi", "lmdeploy"];
const IGNORE_TOP_K = ["ollama", "tgi"];

export function identifySoftware(entry: ListedModel | undefined): string | undefined {
  if (!entry) return undefined;
  if (entry.owned_by === entry.id) return "tgi";
  // Ollama names a model from outside its library NAMESPACE/NAME:TAG, and gives the namespace as its owner.
  const namespace = /([^/]+)\/[^/:]+:[^/:]+$/.exec(entry.id)?.[1];
  return SOFTWARE.get(String(entry.owned_by)) ?? (namespace && namespace === entry.owned_by ? "ollama" : undefined);
}

/** A gateway may hide the page, which is no reason to stop. */
export async function askVersion(software: string, pageAt: (path: string) => URL, probe: Probe) {
  const [path, field] = VERSION_PAGES[software] ?? [];
  if (!path || !field) return undefined;
  const version: unknown = Object((await probe(pageAt(path)).catch(() => undefined))?.json)[field];
  return typeof version === "string" ? version : undefined;
}

export function refuseIgnoredFlags(software: string, generation: Generation): void {
  const flag =
    (generation.stopTokenIds.length > 0 && IGNORE_STOP_TOKEN_IDS.includes(software) && "--stop-token-id") ||
    (generation.topK !== undefined && IGNORE_TOP_K.includes(software) && "--top-k");
  if (flag) throw new InputError(`This server is ${software}, whose OpenAI routes ignore ${flag}. Drop the flag.`);
}
