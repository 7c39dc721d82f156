import { indexFile } from "../../bench/datasets/file.ts";
import { SHAREGPT } from "../../bench/datasets/sharegpt.ts";
import { describeSkips } from "../../bench/datasets/skips.ts";
import { isSyntheticDataset } from "../../bench/datasets/synthetic.ts";
import { type Inspection, type InspectOptions, inspectDataset } from "../../bench/run/dataset.ts";
import { grouped, withoutControls } from "../../bench/words.ts";
import { InputError } from "../../errors.ts";
import { EXIT } from "../exit.ts";
import { log } from "../log.ts";
import { withMonitor } from "../monitor.ts";
import { jsonText, OutputFile, optionalOutput, readerStream } from "../output/file.ts";

export interface DatasetCommandFlags extends InspectOptions {
  column?: string;
  json?: string;
}

const LABEL_WIDTH = 9;
const MOST_CHARACTERS = 400;
const MOST_ITEMS = 40;

function abbreviate(_: string, value: unknown): unknown {
  if (Array.isArray(value) && value.length > MOST_ITEMS) {
    return [...value.slice(0, MOST_ITEMS), `... (${grouped(value.length)} in all)`];
  }
  if (typeof value !== "string") return value;
  // Base64 is an image or a sound, as a data URL or in Anthropic's `source`.
  const shown = /^(data:[^,]*,)?[\w+/]{100}/.test(value) ? 40 : MOST_CHARACTERS;
  return value.length > MOST_CHARACTERS ? `${value.slice(0, shown)}... (${grouped(value.length)} characters)` : value;
}

/** The body as JSON, with a line for each field, and for each message or tool. */
function describeRequest({ route, body, changed }: NonNullable<Inspection["request"]>): string[] {
  const fields = Object.entries(JSON.parse(JSON.stringify(body, abbreviate))).map(([name, value]) => {
    const items = Array.isArray(value) && value.map((item) => `    ${withoutControls(JSON.stringify(item))}`);
    const json = items ? `[\n${items.join(",\n")}\n  ]` : withoutControls(JSON.stringify(value));
    return `  ${withoutControls(JSON.stringify(name))}: ${json}`;
  });
  const added = "model" in body ? "a cache-busting tag" : "the model and a cache-busting tag";
  return [
    "",
    `First request (stress adds ${added}):`,
    `POST ${route}`,
    `{\n${fields.join(",\n")}\n}`,
    ...(changed ? [withoutControls(changed)] : []),
  ];
}

export async function runDataset(path: string, flags: DatasetCommandFlags): Promise<number> {
  if (isSyntheticDataset(path)) {
    throw new InputError(
      `${path} is a synthetic dataset, with no file to read. Give it to "llmbench throughput" or "stress".`,
    );
  }
  const json = optionalOutput("--json", flags.json);
  OutputFile.checkDistinct([json], { "the dataset": path });

  return withMonitor(async (monitor) => {
    const file = await indexFile(path, monitor.onProgress, flags);
    for (const note of file.source.notes) log.warn(note);
    const warnings = file.kind === "file" ? [...file.summary.notices(file.name), ...file.summary.changes()] : [];
    for (const warning of warnings) log.warn(warning);
    const { skipped, request } = await inspectDataset(file, flags, monitor);
    const { records } = file;
    const usable = Object.values(skipped).reduce((left, count) => left - count, records);
    json?.replace(jsonText({ records, usable, skipped }));
    const isUnfiltered = file.layout === SHAREGPT && flags.tokenizer === undefined;
    const lines = [
      `Format   ${file.layout}, as ${file.source.format}`,
      `Records  ${grouped(records)}`,
      `Usable   ${grouped(usable)}${isUnfiltered ? " (before the length filter, which needs --tokenizer)" : ""}`,
      `Skipped  ${grouped(records - usable)}`,
      ...describeSkips(skipped),
      ...file.summary.rows().map(([label, text]) => label.padEnd(LABEL_WIDTH) + text),
      ...(request ? describeRequest(request) : []),
    ];
    readerStream([json]).write(`${lines.join("\n")}\n`);
    return EXIT.done;
  });
}
