import fc from "fast-check";
import { expect, test } from "vitest";
import { InputError } from "../../src/errors.ts";
import { TRITON_SERVICE } from "../../src/protocols/triton/service.ts";
import { encodeElements, readTensors } from "../../src/protocols/triton/tensors.ts";
import { campaign, damagedBytes } from "../support/fuzz.ts";

const whole = (min, max) => fc.bigInt(BigInt(min), BigInt(max)).map(Number);
const TYPES = [
  ["BYTES", "bytes_contents", fc.string({ unit: "grapheme" })],
  ["BOOL", "bool_contents", fc.boolean()],
  ["INT8", "int_contents", whole(-128, 127)],
  ["INT16", "int_contents", whole(-32768, 32767)],
  ["INT32", "int_contents", fc.integer()],
  ["INT64", "int64_contents", fc.maxSafeInteger()],
  ["UINT8", "uint_contents", whole(0, 255)],
  ["UINT16", "uint_contents", whole(0, 65535)],
  ["UINT32", "uint_contents", whole(0, 2 ** 32 - 1)],
  ["UINT64", "uint64_contents", fc.maxSafeNat()],
  ["FP32", "fp32_contents", fc.float()],
  ["FP64", "fp64_contents", fc.double()],
];

const makeTensor = (datatype, data) => ({ name: "x", datatype, shape: [1, data.length], data });

function overTheWire(input, raw = []) {
  const { requestSerialize, requestDeserialize } = TRITON_SERVICE.ModelInfer;
  const request = requestDeserialize(requestSerialize({ inputs: [input], raw_input_contents: raw }));
  return readTensors(request.inputs, request.raw_input_contents)[0].read();
}

test.each(TYPES)("%s survives the wire, raw and in %s", (datatype, field, element) => {
  fc.assert(
    fc.property(fc.array(element), (data) => {
      const tensor = makeTensor(datatype, data);
      const contents = { [field]: datatype === "BYTES" ? data.map((text) => Buffer.from(text)) : data };
      expect(overTheWire(tensor, [encodeElements(tensor)])).toEqual(data);
      expect(overTheWire({ ...tensor, contents })).toEqual(data);
    }),
    { seed: 1, numRuns: 50 },
  );
});

test.each([
  ["BYTES", ["Hi", "", "é"], "02000000 4869 00000000 02000000 c3a9"],
  ["BOOL", [true, false], "01 00"],
  ["INT32", [-1, 258], "ffffffff 02010000"],
  ["UINT64", [2 ** 40], "0000000000010000"],
  ["FP32", [1.5], "0000c03f"],
])("%s %j is laid out as Triton lays it out", (datatype, data, hex) => {
  expect(encodeElements(makeTensor(datatype, data)).toString("hex")).toBe(hex.replaceAll(" ", ""));
});

test.each(TYPES)("raw %s that is cut short or runs on is refused", (datatype, _field, element) => {
  fc.assert(
    fc.property(fc.array(element, { minLength: 1 }), fc.nat(), (data, cut) => {
      const tensor = makeTensor(datatype, data);
      const bytes = encodeElements(tensor);
      for (const wrong of [
        bytes.subarray(0, cut % bytes.length),
        Buffer.concat([bytes, Buffer.alloc(1 + (cut % 9))]),
      ]) {
        expect(() => overTheWire(tensor, [wrong])).toThrow(InputError);
      }
    }),
    { seed: 2, numRuns: 30 },
  );
});

test.each(TYPES.filter(([datatype]) => /^(BYTES|U?INT(8|16|32))$/.test(datatype)))(
  "damaged raw %s is refused, or read as just what it holds",
  (datatype, _field, element) => {
    const cases = fc.array(element, { maxLength: 4 }).chain((data) => {
      const tensor = makeTensor(datatype, data);
      return fc.tuple(fc.constant(tensor), damagedBytes(encodeElements(tensor)));
    });
    const property = fc.property(cases, ([tensor, bytes]) => {
      try {
        expect(encodeElements({ ...tensor, data: overTheWire(tensor, [bytes]) })).toEqual(bytes);
      } catch (error) {
        if (!(error instanceof InputError)) throw error;
      }
    });
    fc.assert(property, campaign(100));
  },
);

test("text that is not UTF-8 is refused, raw and in contents", () => {
  const [tensor, latin1] = [makeTensor("BYTES", [""]), Buffer.from("café", "latin1")];
  const words = "x has text that is not UTF-8";
  expect(() => overTheWire(tensor, [Buffer.concat([Buffer.of(4, 0, 0, 0), latin1])])).toThrow(words);
  expect(() => overTheWire({ ...tensor, contents: { bytes_contents: [latin1] } })).toThrow(words);
});

test("malformed tensors are refused by name", () => {
  const one = makeTensor("INT32", [1]);
  const raw = [encodeElements(one)];
  expect(() => overTheWire({ ...one, shape: [2 ** 40, 2 ** 40] }, raw)).toThrow(/^x is INT32 .* 4 bytes/);
  expect(() => overTheWire({ ...one, shape: [-1, -1] }, raw)).toThrow("x has the shape [-1,-1]");
  expect(() => overTheWire({ ...one, datatype: "BF16" }, raw)).toThrow('x has the datatype "BF16"');
  expect(() => overTheWire({ ...one, contents: { int_contents: [1] } }, raw)).toThrow("x has both");
  expect(() => overTheWire({ ...one, contents: { fp32_contents: [1] } })).toThrow("0 in int_contents");
  expect(() => overTheWire(one, [...raw, ...raw])).toThrow("1 tensors and 2 raw contents");
});

test.each([
  ["UINT32", -1],
  ["INT8", 128],
  ["INT32", 0.5],
  ["BOOL", 1],
  ["BYTES", 1],
  ["FP32", "1"],
])("%s cannot hold %j", (datatype, value) => {
  expect(() => encodeElements(makeTensor(datatype, [value]))).toThrow(`x is ${datatype}, which cannot hold`);
});
