import fc from "fast-check";

/** For `fc.assert`. LLMBENCH_FUZZ=N runs N times as many cases, from the seed N. */
export function campaign(numRuns: number) {
  const scale = Number(process.env.LLMBENCH_FUZZ || 1);
  return { seed: scale, numRuns: scale * numRuns };
}

/** The bytes after a few edits, each of which overwrites, inserts or drops some. `hot` is where half of them land. */
export function damagedBytes(bytes: Buffer, hot = bytes.length): fc.Arbitrary<Buffer> {
  const edit = fc.record({
    at: fc.oneof(fc.nat(hot), fc.nat(bytes.length)),
    drop: fc.constantFrom(0, 1, 1, 1, 4, Number.POSITIVE_INFINITY),
    put: fc.oneof(fc.uint8Array({ maxLength: 4 }), fc.constantFrom([0], [0x80], [0xff, 0xff, 0xff, 0x7f], [0x39])),
    nudge: fc.constantFrom(0, 0, 0, 1, -1),
  });
  const apply = (old: Buffer, { at, drop, put, nudge }) =>
    nudge
      ? Buffer.from(old.map((byte, index) => (index === at ? byte + nudge : byte)))
      : Buffer.concat([old.subarray(0, at), Buffer.from(put), old.subarray(at + drop)]);
  return fc.array(edit, { minLength: 1, maxLength: 3 }).map((edits) => edits.reduce(apply, bytes));
}

/** Stand-ins for what `JSON.stringify` cannot write. */
const LITERALS = { "@deep": `${"[".repeat(20_000)}${"]".repeat(20_000)}`, "@endless": "1e999" };

const AWKWARD = [
  ...[null, true, false, "", " ", "\ud800", "__proto__", [], [[]], [null], {}, { length: 2 ** 32 }, { toString: 1 }],
  ...[
    -1,
    0,
    0.5,
    1,
    2,
    3,
    129,
    2 ** 30,
    2 ** 31,
    2 ** 53,
    2 ** 64,
    -(2 ** 63),
    1e-320,
    1e308,
    ...Object.keys(LITERALS),
  ],
];

function pathsIn(value: unknown): string[][] {
  if (typeof value !== "object" || value === null) return [];
  return Object.entries(value).flatMap(([key, inner]) => [[key], ...pathsIn(inner).map((path) => [key, ...path])]);
}

function replaced(value: unknown, [key, ...rest]: string[], replacement: unknown): unknown {
  if (key === undefined) return replacement;
  if (typeof value !== "object" || value === null) return value;
  return Object.assign(Array.isArray(value) ? [...value] : { ...value }, {
    [key]: replaced(value[key], rest, replacement),
  });
}

/** The JSON of `value` with one or two of its parts, or of the further `fields`, dropped or replaced. */
export function damagedJson(value: object, fields: string[] = []): fc.Arbitrary<string> {
  const edit = fc.tuple(
    fc.constantFrom(...pathsIn(value), ...fields.map((field) => [field])),
    fc.oneof({ arbitrary: fc.constantFrom(undefined, ...AWKWARD), weight: 4 }, fc.jsonValue({ maxDepth: 2 })),
  );
  return fc.array(edit, { minLength: 1, maxLength: 2 }).map((edits) => {
    const damaged = edits.reduce((old, [path, replacement]) => replaced(old, path, replacement), value);
    return JSON.stringify(damaged).replace(/"(@deep|@endless)"/g, (_, name) => LITERALS[name]);
  });
}
