import { InputError } from "../../errors.ts";
import { isObject } from "../../json.ts";
import { parseJsonObject, readBytes, refuseLfsPointer } from "./read-file.ts";

const LENGTH_BYTES = 8;
/** The format's own limit. */
const LARGEST_HEADER_BYTES = 100_000_000;

export interface StoredTensor {
  name: string;
  file: string;
  dtype: string;
  shape: number[];
  /** From the start of the file. */
  byteOffset: number;
  byteLength: number;
}

const areCounts = (value: unknown): value is number[] =>
  Array.isArray(value) && value.every((item) => Number.isSafeInteger(item) && item >= 0);

function truncated(file: string, fileSize: number, needed: number): InputError {
  return new InputError(`${file} is truncated: it has ${fileSize} bytes and needs ${needed}. Download it again.`);
}

export function corrupt(file: string, fault: string): InputError {
  return new InputError(`${file} is corrupt: ${fault}. Download it again.`);
}

function parseEntry(file: string, name: string, entry: unknown, dataStart: number): StoredTensor {
  if (isObject(entry) && typeof entry.dtype === "string" && areCounts(entry.shape)) {
    const [start, end] = areCounts(entry.data_offsets) ? entry.data_offsets : [];
    if (start !== undefined && end !== undefined && start <= end) {
      const { dtype, shape } = entry;
      return { name, file, dtype, shape, byteOffset: dataStart + start, byteLength: end - start };
    }
  }
  throw corrupt(file, `its header's entry for ${name} is malformed`);
}

/**
 * The tensors of one file. As the format demands, they must fill it exactly: that is all that shows a damaged header
 * length, which would shift every weight.
 */
export async function readSafetensorsHeader(file: string): Promise<StoredTensor[]> {
  await refuseLfsPointer(file);
  const { bytes, fileSize } = await readBytes(file, 0, LENGTH_BYTES);
  if (fileSize < LENGTH_BYTES) throw truncated(file, fileSize, LENGTH_BYTES);
  const headerLength = Number(bytes.readBigUInt64LE());
  if (headerLength > LARGEST_HEADER_BYTES) {
    throw new InputError(`${file} is not a safetensors file, whatever its name says. Download it again.`);
  }
  const dataStart = LENGTH_BYTES + headerLength;
  if (fileSize < dataStart) throw truncated(file, fileSize, dataStart);

  const header = (await readBytes(file, LENGTH_BYTES, headerLength)).bytes.toString();
  const tensors = Object.entries(parseJsonObject(header, `The header of ${file}`))
    .filter(([name]) => name !== "__metadata__")
    .map(([name, entry]) => parseEntry(file, name, entry, dataStart))
    .sort((a, b) => a.byteOffset - b.byteOffset || a.byteLength - b.byteLength);

  let end = dataStart;
  for (const { name, byteOffset, byteLength } of tensors) {
    if (byteOffset < end) throw corrupt(file, `${name} overlaps another tensor`);
    if (byteOffset > end) throw corrupt(file, `the ${byteOffset - end} bytes before ${name} belong to no tensor`);
    end = byteOffset + byteLength;
  }
  if (fileSize < end) throw truncated(file, fileSize, end);
  if (fileSize > end) throw corrupt(file, `its last ${fileSize - end} bytes belong to no tensor`);
  return tensors;
}
