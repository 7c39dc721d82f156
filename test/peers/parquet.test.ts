import { join } from "node:path";
import { expect, test } from "vitest";
import { recordsOf } from "../bench/dataset-support.ts";
import { scratchFolder } from "../bench/support.ts";
import { askPeer } from "./run.ts";

test("Parquet gives the records that pyarrow was given, however it wrote them", async () => {
  const folder = scratchFolder();
  const { records, files } = await askPeer("parquet", folder);
  expect(files).toHaveLength(12);
  for (const file of files) expect.soft((await recordsOf(join(folder, file))).records, file).toEqual(records);
});
