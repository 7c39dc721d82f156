import { InputError } from "../../errors.ts";
import { decodeText } from "../text.ts";

/** BYTES elements are UTF-8 text here, and 64-bit integers are rounded past 2^53. */
export type Element = string | number | boolean;

export interface TensorHeader {
  name: string;
  datatype: string;
  shape: number[];
}

export interface Tensor extends TensorHeader {
  /** Flat, in row-major order. */
  data: Element[];
}

/** A tensor in a gRPC message. Its elements are in `contents`, or else in the message's raw contents. */
export interface WireTensor extends TensorHeader {
  contents?: Record<string, (Buffer | number | boolean)[]> | null;
}

interface FixedType {
  width: number;
  /** The field of `contents` that holds this datatype. */
  field: string;
  accepts(value: Element): boolean;
  read(bytes: Buffer, at: number): Element;
  write(bytes: Buffer, value: number, at: number): void;
}

function integer(width: 1 | 2 | 4 | 8, sign: "Int" | "UInt"): FixedType {
  const values = 2 ** (8 * width);
  const least = sign === "Int" ? -values / 2 : 0;
  const wide = width === 8;
  return {
    width,
    field: `${sign.toLowerCase()}${wide ? 64 : ""}_contents`,
    accepts: (value) =>
      typeof value === "number" && Number.isInteger(value) && value >= least && value < least + values,
    read: (bytes, at) => (wide ? Number(bytes[`readBig${sign}64LE`](at)) : bytes[`read${sign}LE`](at, width)),
    write: (bytes, value, at) =>
      wide ? bytes[`writeBig${sign}64LE`](BigInt(value), at) : bytes[`write${sign}LE`](value, at, width),
  };
}

function float(width: 4 | 8, kind: "Float" | "Double"): FixedType {
  return {
    width,
    field: `fp${8 * width}_contents`,
    accepts: (value) => typeof value === "number",
    read: (bytes, at) => bytes[`read${kind}LE`](at),
    write: (bytes, value, at) => bytes[`write${kind}LE`](value, at),
  };
}

const BOOL: FixedType = {
  width: 1,
  field: "bool_contents",
  accepts: (value) => typeof value === "boolean",
  read: (bytes, at) => bytes[at] !== 0,
  write: (bytes, value, at) => bytes.writeUInt8(value, at),
};

function decodeHalf(bits: number): number {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  const special = fraction === 0 ? Number.POSITIVE_INFINITY : Number.NaN;
  const size =
    exponent === 31 ? special : exponent === 0 ? fraction / 2 ** 24 : (1024 + fraction) * 2 ** (exponent - 25);
  return bits >> 15 ? -size : size;
}

let halves: Float32Array | undefined;

/** An embedding table has millions of values, so each is looked up. */
function readHalf(bytes: Buffer, at: number): number {
  halves ??= new Float32Array(2 ** 16).map((_, bits) => decodeHalf(bits));
  return halves[bytes.readUInt16LE(at)] as number;
}

/** FP16 has no field in `contents`. It is only received, never sent. */
const FP16: FixedType = { width: 2, field: "raw contents", accepts: () => false, read: readHalf, write() {} };

const FIXED_TYPES = new Map<string, FixedType>([
  ["BOOL", BOOL],
  ["FP16", FP16],
  ["FP32", float(4, "Float")],
  ["FP64", float(8, "Double")],
  ...([1, 2, 4, 8] as const).flatMap((width) => [
    [`INT${8 * width}`, integer(width, "Int")] as const,
    [`UINT${8 * width}`, integer(width, "UInt")] as const,
  ]),
]);

/** Each BYTES element has a length prefix of this size. */
const LENGTH_BYTES = 4;

function fixedType({ name, datatype }: TensorHeader): FixedType {
  const type = FIXED_TYPES.get(datatype);
  if (type) return type;
  throw new InputError(
    `${name} has the datatype "${datatype}". Use one of BYTES, ${[...FIXED_TYPES.keys()].join(", ")}.`,
  );
}

export function elementCount({ name, shape }: TensorHeader): number {
  if (shape.every((size) => Number.isSafeInteger(size) && size >= 0)) {
    return shape.includes(0) ? 0 : shape.reduce((count, size) => count * size, 1);
  }
  throw new InputError(`${name} has the shape [${shape}], but sizes are whole numbers of at least 0.`);
}

export function sizeMismatch(tensor: TensorHeader, found: string): InputError {
  const { name, datatype, shape } = tensor;
  return new InputError(
    `${name} is ${datatype} [${shape}], which is ${elementCount(tensor)} elements, but it has ${found}.`,
  );
}

/** Encodes a tensor's raw contents: little-endian, with no padding. */
export function encodeElements(tensor: Tensor): Buffer {
  const { name, datatype, data } = tensor;
  const refuse = (value: Element) =>
    new InputError(`${name} is ${datatype}, which cannot hold ${JSON.stringify(value)}.`);
  if (datatype === "BYTES") {
    return Buffer.concat(
      data.map((text) => {
        if (typeof text !== "string") throw refuse(text);
        const framed = Buffer.allocUnsafe(LENGTH_BYTES + Buffer.byteLength(text));
        framed.writeUInt32LE(framed.write(text, LENGTH_BYTES));
        return framed;
      }),
    );
  }
  const { width, accepts, write } = fixedType(tensor);
  const bytes = Buffer.allocUnsafe(width * data.length);
  for (const [index, value] of data.entries()) {
    if (!accepts(value)) throw refuse(value);
    write(bytes, Number(value), index * width);
  }
  return bytes;
}

export function decodeRaw(tensor: TensorHeader, bytes: Buffer): Element[] {
  const count = elementCount(tensor);
  if (tensor.datatype !== "BYTES") {
    const { width, read } = fixedType(tensor);
    if (bytes.length !== count * width) throw sizeMismatch(tensor, `${bytes.length} bytes`);
    const elements = new Array<Element>(count);
    for (let index = 0; index < count; index++) elements[index] = read(bytes, index * width);
    return elements;
  }
  const texts: Buffer[] = [];
  let at = 0;
  while (texts.length < count && at + LENGTH_BYTES <= bytes.length) {
    const start = at + LENGTH_BYTES;
    at = start + bytes.readUInt32LE(at);
    texts.push(bytes.subarray(start, at));
  }
  if (texts.length === count && at === bytes.length) return texts.map((text) => decodeText(tensor.name, text));
  throw sizeMismatch(tensor, `${bytes.length} bytes that are not as many strings, each after its 32-bit length`);
}

function decodeTyped(tensor: WireTensor): Element[] {
  const field = tensor.datatype === "BYTES" ? "bytes_contents" : fixedType(tensor).field;
  const values = tensor.contents?.[field] ?? [];
  if (values.length !== elementCount(tensor)) throw sizeMismatch(tensor, `${values.length} in ${field}`);
  return values.map((value) => (typeof value === "object" ? decodeText(tensor.name, value) : value));
}

/** A tensor that is decoded on demand, so that the caller can check its size first. */
export interface LazyTensor extends TensorHeader {
  read(): Element[];
}

/** Reads the tensors of a request or a response. `raw` has one buffer per tensor, or is empty. */
export function readTensors(tensors: WireTensor[], raw: Buffer[]): LazyTensor[] {
  if (raw.length > 0 && raw.length !== tensors.length) {
    throw new InputError(
      `There are ${tensors.length} tensors and ${raw.length} raw contents. Give one for each, or none.`,
    );
  }
  return tensors.map((tensor, index) => {
    const { name, datatype, shape, contents } = tensor;
    const bytes = raw[index];
    if (bytes && Object.values(contents ?? {}).some((values) => values.length > 0)) {
      throw new InputError(`${name} has both contents and raw contents. Give one of them.`);
    }
    return { name, datatype, shape, read: () => (bytes ? decodeRaw(tensor, bytes) : decodeTyped(tensor)) };
  });
}
