import { join } from "node:path";
import { HubSource } from "../../engine/models/hub/hub-source.ts";
import { InputError } from "../../errors.ts";
import type { ProgressListener } from "../../progress.ts";
import { listSome, printable } from "../words.ts";

const FORM = "hf://datasets/OWNER/NAME/FILE";
/** As in `huggingface_hub`, a revision follows an @. It has a slash only if it is one of the hub's own. */
const ADDRESS = /^hf:\/\/datasets\/([\w.-]+\/[\w.-]+)(?:@(refs\/(?:convert|pr)\/\w+|[^/]+))?(?:\/(.*))?$/i;
const WEB_ADDRESS =
  /^https?:\/\/(?:huggingface|hf)\.co\/datasets\/([^/?#]+\/[^/?#]+)(?:\/(?:blob|resolve|tree)\/([^/?#]+)([^?#]*))?/;
const DATA_FILE = /\.(parquet|xlsx|(jsonl?|ndjson|csv|tsv|txt)(\.gz)?)$/i;
const LISTED_FILES = 12;

function explainAddress(address: string): InputError {
  const [, id, revision = "main", file = ""] = WEB_ADDRESS.exec(address) ?? [];
  if (id) {
    const name = `hf://datasets/${id}${revision === "main" ? "" : `@${revision}`}${file}`;
    return new InputError(`Name a dataset on the hub as ${printable(name, 300)}.`);
  }
  // The address is not repeated, since it may hold a password or a signature.
  if (/^http/i.test(address)) return new InputError("A dataset can't be a URL. Download it, or pipe it in as -.");
  return new InputError(`${address} does not name a dataset's file on the hub. Write ${FORM}.`);
}

async function explainMissing(hub: HubSource, root: string, file: string): Promise<InputError> {
  const all = (await hub.listAll()).filter((name) => DATA_FILE.test(name));
  const below = all.filter((name) => name.startsWith(file));
  const names = below.length > 0 ? below : all;
  const problem = file === "" ? `Name one file of ${hub.name}` : `${hub.name} has no file ${file}`;
  if (names.length === 0) return new InputError(`${problem}. It has no Parquet, JSON, CSV or text file.`);
  const lines = names.map((name) => `${root}/${printable(name, 300)}`);
  return new InputError(`${problem}. Choose from:\n  ${listSome(lines, LISTED_FILES, "\n  ")}`);
}

/** Gives the file's path in the hub's cache, and downloads it if it is not there. */
export async function fetchHubDataset(address: string, onProgress?: ProgressListener): Promise<string> {
  const [, id, written, file = ""] = ADDRESS.exec(address) ?? [];
  const revision = written?.replace(/%2F/gi, "/").replace(/^~parquet$/, "refs/convert/parquet");
  // Each of these becomes a path in the cache.
  const leavesCache = [id, revision, file].some((path) => path?.split("/").includes(".."));
  if (id === undefined || leavesCache) throw explainAddress(address);
  const hub = await HubSource.open(id, { onProgress, revision }, "dataset");
  if (!(await hub.has(file)))
    throw await explainMissing(hub, `hf://datasets/${id}${written ? `@${written}` : ""}`, file);
  await hub.fetch([file]);
  return join(hub.folder, file);
}
