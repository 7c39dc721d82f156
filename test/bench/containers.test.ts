import { execFileSync, spawn } from "node:child_process";
import { readdirSync, readFileSync, realpathSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";
import { gzipSync } from "node:zlib";
import { unzipSync, zipSync } from "fflate";
import { afterEach, expect, onTestFinished, test, vi } from "vitest";
import { fetchHubDataset } from "../../src/bench/datasets/hub.ts";
import { checkImageFile } from "../../src/bench/datasets/image-files.ts";
import { withTemporaryFolder, writeWithinLimits } from "../../src/bench/datasets/temporary.ts";
import { InputError } from "../../src/errors.ts";
import { packagePath } from "../../src/paths.ts";
import { COMMIT, startMockHub } from "../engine/models/mock-hub.ts";
import { recordsOf, workbookOf } from "./dataset-support.ts";
import { jsonLines, scratchFile, scratchFolder } from "./support.ts";

const PARQUET = readFileSync(packagePath("test/fixtures/records.parquet"));
const PROMPTS = [{ prompt: "a, b" }, { prompt: "é" }];
const JSON_LINES = '{"prompt":"a, b"}\n{"prompt":"é"}\n';

afterEach(() => void vi.unstubAllEnvs());

/** Gives a function that lists the temporary files. A test's own files are made before this. */
function watchTemporaryFiles() {
  const folder = scratchFolder();
  vi.stubEnv("TMPDIR", folder);
  return () => readdirSync(folder);
}

function pipeWith(content: string | Buffer): string {
  const path = join(scratchFolder(), "63");
  execFileSync("mkfifo", [path]);
  const writer = spawn("cp", [scratchFile(content), path]);
  onTestFinished(() => void writer.kill());
  return path;
}

test.each([
  ["a.jsonl", JSON_LINES, PROMPTS],
  ["a.json", `\ufeff${JSON.stringify(PROMPTS, null, 2)}`, PROMPTS],
  ["a.CSV", "id;prompt\r\n1;a, b\r\n2;é\r\n", PROMPTS],
  ["b.csv", '"prompt"\n"a, b"\né\n', PROMPTS],
  ["a.txt", "[INST] a, b\nPAR1\n", ["[INST] a, b", "PAR1"]],
  ["a.xlsx", workbookOf({ one: [["prompt"], ["a, b"], ["é"]] }), PROMPTS],
])("%s reads alike when gzipped or piped, and may be opened again", async (name, content, records) => {
  const packed = gzipSync(content);
  const paths = [
    scratchFile(packed, `${name}.gz`),
    scratchFile(content, `${name}.gz`),
    pipeWith(content),
    pipeWith(packed),
  ];
  const listTemporary = watchTemporaryFiles();
  for (const path of paths) expect((await recordsOf(path)).records).toEqual(records);
  const made = listTemporary();
  for (const path of paths) expect((await recordsOf(path)).records).toEqual(records);
  expect(listTemporary()).toEqual(made);
});

test("lines that are lists of messages are records, however long the first is", async () => {
  const chats = ["x".repeat(2 ** 20), "y"].map((content) => [{ role: "user", content }]);
  expect((await recordsOf(scratchFile(jsonLines(chats)))).records.map(([{ content }]) => content[0])).toEqual([
    "x",
    "y",
  ]);
});

test("a table passes on the columns that look as if they shape the load", async () => {
  const { records } = await recordsOf(scratchFile("id,prompt,My LoRA\n1,a,b\n", "a.csv"));
  expect(records).toEqual([{ prompt: "a", "My LoRA": "b" }]);
});

test("a stream that is read as lines for want of a header says so", async () => {
  expect((await recordsOf(pipeWith("id,words\n1,a\n"))).notes).toEqual([expect.stringContaining("--column")]);
  expect((await recordsOf(pipeWith("id,words\n1,a\n"), { column: "words" })).records).toEqual([{ prompt: "a" }]);
});

test("a fault inside an archive is placed under the user's name for it", async () => {
  const path = scratchFile(gzipSync(`${JSON_LINES}{"prompt" 1}`), "a.jsonl.gz");
  await expect(recordsOf(path)).rejects.toThrow(`${path} is malformed in record 3, at line 3`);
});

test.each([
  ["a cut gzip file", gzipSync(JSON_LINES).subarray(0, -9), "is a damaged gzip file"],
  ["a gzip bomb", Buffer.concat(Array(2000).fill(gzipSync(Buffer.alloc(2 ** 22, "a")))), "larger than 16 MiB"],
  ["a cut Parquet file", PARQUET.subarray(0, -9), "can't be read as Parquet"],
  ["a zstd file", Buffer.from("28b52ffd0000", "hex"), "not with gzip"],
])("%s is refused, and leaves nothing behind", async (_, content, words) => {
  const path = scratchFile(content, "a.txt.gz");
  const listTemporary = watchTemporaryFiles();
  await expect(recordsOf(path)).rejects.toThrow(words);
  expect(listTemporary()).toEqual([]);
});

test("a stream that never ends, and a full disk, are named", async () => {
  function* endless() {
    for (;;) yield Buffer.alloc(1e5, "a\n");
  }
  const listTemporary = watchTemporaryFiles();
  const write = (path?: string) =>
    withTemporaryFolder("a.gz", (folder) => writeWithinLimits("a.gz", endless(), path ?? join(folder, "a"), 1e7));
  await expect(write()).rejects.toThrow("a.gz holds over 0.01 GB");
  await expect(write("/dev/full")).rejects.toThrow(/the disk is full. Set TMPDIR/);
  expect(listTemporary()).toEqual([]);
});

test.each([
  [`<row r="1"/>${" ".repeat(21e6)}`, "unpacks to over 20.0 MB"],
  ['<row r="1048576"><c r="XFD1048576"><v>1</v></c></row>', "spans over 20,000,000 cells"],
  ['<row r="999999999"/>', "spans over 20,000,000 cells"],
])("small workbook %# would take too much memory, and is refused", async (rows, words) => {
  const sheet = Buffer.from(`<worksheet><sheetData>${rows}</sheetData></worksheet>`);
  const workbook = zipSync({ ...unzipSync(workbookOf({ one: [] })), "xl/0.xml": sheet }, { level: 1 });
  await expect(recordsOf(scratchFile(Buffer.from(workbook), "a.xlsx"))).rejects.toThrow(words);
});

test("Parquet gives the JSON that it stands for, and its images as files", async () => {
  const path = scratchFile(PARQUET, "a.bin");
  watchTemporaryFiles();
  const { records, format, imageFolders } = await recordsOf(path);
  const user = { role: "user", content: "Hi" };
  expect([format, ...records]).toEqual([
    "Parquet",
    {
      messages: [user],
      max_tokens: 7,
      time: "2024-01-02T03:04:05.006Z",
      schema: { default: null },
      image: expect.any(String),
    },
    { messages: [user, { role: "assistant", content: null, tool_calls: [{ id: "c" }] }], image: "y.png" },
    { max_tokens: 2 ** 40, audio: { binaryBytes: 3 } },
  ]);
  expect(readFileSync(checkImageFile(records[0].image, imageFolders).path).toString("latin1")).toMatch(
    /^\x89PNG.*IEND/s,
  );
});

test("an image that a Parquet file lacks is reported with the user's folder alone", async () => {
  const path = scratchFile(PARQUET, "a.parquet");
  const folder = realpathSync(dirname(path));
  const { imageFolders } = await recordsOf(path);
  expect(() => checkImageFile("y.png", imageFolders)).toThrow(`no such file in ${folder}. Name`);
  expect(() => checkImageFile(scratchFile("", "b.png"), imageFolders)).toThrow(`outside ${folder}. To allow`);
  const piped = await recordsOf(pipeWith(PARQUET));
  expect(() => checkImageFile("y.png", piped.imageFolders)).toThrow("no folder of its own");
});

test("a Parquet file with any byte changed is read or refused", async () => {
  const folder = scratchFolder();
  watchTemporaryFiles();
  for (let at = 4; at < PARQUET.length; at += 47) {
    const path = join(folder, `${at}.parquet`);
    await writeFile(path, Buffer.from(PARQUET).fill(PARQUET[at] ^ 0x55, at, at + 1));
    await recordsOf(path).catch((error) => expect(error, `byte ${at}`).toBeInstanceOf(InputError));
  }
});

async function hubWith(files: Record<string, string | Buffer>) {
  const hub = await startMockHub(scratchFolder());
  hub.type = "dataset";
  for (const [name, content] of Object.entries(files)) hub.files.set(name, Buffer.from(content));
  const home = scratchFolder();
  for (const name of Object.keys(process.env))
    if (/^(HF_|HUGGING|TRANSFORMERS_)/.test(name)) vi.stubEnv(name, undefined);
  vi.stubEnv("HF_HOME", home);
  vi.stubEnv("HF_ENDPOINT", hub.url);
  return { hub, snapshot: join(home, "hub/datasets--tests--tiny/snapshots", COMMIT) };
}

const ROOT = "hf://datasets/tests/tiny";

test("a file on the hub is downloaded alone, into the standard cache, and then works offline", async () => {
  const { hub, snapshot } = await hubWith({ "data/a b.jsonl.gz": gzipSync(JSON_LINES), "other.csv": "" });
  watchTemporaryFiles();
  expect(await recordsOf(`${ROOT}/data/a b.jsonl.gz`)).toMatchObject({ records: PROMPTS, imageFolders: [] });
  expect(readdirSync(snapshot)).toEqual(["data"]);
  hub.requests.length = 0;
  vi.stubEnv("HF_HUB_OFFLINE", "1");
  expect(await fetchHubDataset(`${ROOT}/data/a b.jsonl.gz`)).toBe(join(snapshot, "data/a b.jsonl.gz"));
  expect(hub.requests).toEqual([]);
});

test("a gated dataset needs the token, and a revision follows an @", async () => {
  const { hub } = await hubWith({ "a.txt": "main" });
  hub.gateToken = "secret";
  hub.refs["refs/convert/parquet"] = { commit: "1".repeat(40), files: { "a.txt": Buffer.from("converted") } };
  await expect(fetchHubDataset(`${ROOT}/a.txt`)).rejects.toThrow(`Accept its terms at ${hub.url}/datasets/tests/tiny`);
  vi.stubEnv("HF_TOKEN", "secret");
  for (const revision of ["refs/convert/parquet", "refs%2Fconvert%2Fparquet", "~parquet"]) {
    expect(readFileSync(await fetchHubDataset(`${ROOT}@${revision}/a.txt`), "utf8")).toBe("converted");
  }
  await expect(fetchHubDataset(`${ROOT}@v2/a.txt`)).rejects.toThrow('has no revision "v2". After the @');
});

test("a name that gives no file gets the files to choose from", async () => {
  await hubWith({ "README.md": "", "a.csv": "a", "data/b.parquet": "b" });
  await fetchHubDataset(`${ROOT}/data/b.parquet`);
  const messages = {
    [ROOT]: `Name one file of tests/tiny. Choose from:\n  ${ROOT}/a.csv\n  ${ROOT}/data/b.parquet`,
    [`${ROOT}/data`]: `tests/tiny has no file data. Choose from:\n  ${ROOT}/data/b.parquet`,
    [`${ROOT}/../../a`]: "Write hf://datasets/OWNER/NAME/FILE",
    "hf://tests/tiny": "Write hf://datasets/OWNER/NAME/FILE",
    "hf://datasets/tests/none/a.csv": "tests/none is not a dataset that",
    "https://huggingface.co/datasets/tests/tiny/blob/main/a.csv?download=true": `as ${ROOT}/a.csv.`,
  };
  for (const [name, message] of Object.entries(messages)) await expect(fetchHubDataset(name)).rejects.toThrow(message);
});
