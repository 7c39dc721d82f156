// Reads an experiment file into its servers, workloads and loads.
import { createReadStream } from "node:fs";
import { InputError, messageOf } from "../../errors.ts";
import { grouped, printable } from "../words.ts";
import { MAX_FILE_SIZE, type Mapping, type Mistakes, readDocument } from "./document.ts";
import { type Axes, EntryReader, type Section } from "./entry.ts";
import type { Templates } from "./template.ts";
import type { Entry, ExperimentFile, FlagTable } from "./types.ts";

/** Servers x workloads x loads x runs. */
const MAX_RUNS = 2000;
const SECTIONS: Section[] = ["servers", "workloads", "loads"];
const TOP_KEYS = [...SECTIONS, "title"];

export async function readText(path: string): Promise<string> {
  const chunks = await createReadStream(path, { end: MAX_FILE_SIZE })
    .toArray()
    .catch((error: NodeJS.ErrnoException) => {
      const causes: Record<string, string> = { ENOENT: "there is no such file", EISDIR: "it is a folder" };
      throw new InputError(`Can't read ${path}: ${causes[error.code ?? ""] ?? messageOf(error)}.`);
    });
  const bytes = Buffer.concat(chunks);
  if (bytes.length > MAX_FILE_SIZE) throw new InputError(`${path} is over 1 MB, too large for an experiment file.`);
  try {
    return new TextDecoder("utf-8", { fatal: true }).decode(bytes).replace(/\r\n?/g, "\n");
  } catch {
    throw new InputError(`${path} is not text in UTF-8. Save it as UTF-8.`);
  }
}

function listEntries(top: Mapping, section: Section, mistakes: Mistakes): Mapping[] {
  const pair = top.pairs.get(section);
  if (!pair && section !== "servers") return [{ ...top, pairs: new Map() }];
  if (pair?.value.kind !== "list" || pair.value.items.length === 0)
    return (
      mistakes.add(pair ?? top, `${section} must be a list of at least one entry, each beginning with "- ".`) ?? []
    );
  const example = {
    servers: "url: http://localhost:8000",
    workloads: "dataset: prompts.jsonl",
    loads: "concurrency: 8",
  };
  return pair.value.items.flatMap((item) =>
    item.kind === "mapping" ? item : (mistakes.add(item, `An entry has keys, as in "- ${example[section]}".`) ?? []),
  );
}

export function refuseTooMany(runs: number, place: { line: number }, mistakes: Mistakes): void {
  if (runs <= MAX_RUNS) return;
  const count = runs < 1e15 ? grouped(runs) : "too many";
  mistakes.stop(
    place,
    `The experiment has ${count} runs, and the limit is ${grouped(MAX_RUNS)}. Shorten a list, or split the file.`,
  );
}

function checkLabels(entries: Entry[], section: Section, mistakes: Mistakes): void {
  const seen = new Map<string, Entry>();
  for (const entry of entries.filter(({ isSound }) => isSound)) {
    const other = seen.get(entry.label);
    const fix =
      other?.line === entry.line
        ? "A list has a value twice"
        : `Line ${other?.line} has the other. Give each its own label`;
    if (other) mistakes.add(entry, `Two ${section} are named "${entry.label}". ${fix}.`);
    seen.set(entry.label, entry);
  }
}

/** What is wrong goes to `mistakes`, and the result holds what could be read. */
export function readExperimentFile(
  text: string,
  flags: FlagTable,
  templates: Templates,
  mistakes: Mistakes,
): ExperimentFile {
  const top = readDocument(text, mistakes);
  if (top.kind !== "mapping")
    return mistakes.stop(top, "An experiment file has the keys servers, workloads and loads.");
  const reader = new EntryReader(flags, templates, mistakes);

  // The runs are counted before any matrix is written out.
  const countCombinations = (axes: Axes) => [...axes.values()].reduce((count, values) => count * values.length, 1);
  const sections = SECTIONS.map((section) => {
    const entries = listEntries(top, section, mistakes).map((node) => ({ node, axes: reader.readAxes(node) }));
    const count = entries.reduce((sum, { axes }) => sum + countCombinations(axes), 0);
    return { section, entries, count, line: top.pairs.get(section)?.line ?? top.line };
  });
  const largest = sections.reduce((a, b) => (b.count > a.count ? b : a));
  refuseTooMany(
    sections.reduce((runs, { count }) => runs * (count || 1), 1),
    largest,
    mistakes,
  );

  const [servers = [], workloads = [], loads = []] = sections.map(({ section, entries }) => {
    const all = entries.flatMap(({ node, axes }) => reader.readEntries(section, node, axes));
    checkLabels(all, section, mistakes);
    return all;
  });
  // As in a Compose file, x- keys only hold anchors.
  const flagPairs = [...top.pairs.values()].filter(({ key }) => !TOP_KEYS.includes(key) && !key.startsWith("x-"));
  const title = top.pairs.get("title")?.value;
  if (title && title.kind !== "scalar") mistakes.add(title, "title takes text. Put it in quotes.");
  return {
    title: (title?.kind === "scalar" && printable(title.text, 200)) || undefined,
    defaults: reader.readSettings("top", flagPairs, TOP_KEYS),
    servers,
    workloads,
    loads,
  };
}
