import { expect, test } from "vitest";
import { z } from "zod";
import { seededRandom } from "../../../src/random.ts";
import { findViolation } from "./schemas.ts";
import { compileFormat, createAcceptor, EOS, isAllowed } from "./support.ts";

const UUID = "123e4567-e89b-42d3-a456-426614174000";

test.each<[string, z.ZodType, unknown]>([
  ["email", z.email(), "ann.lee+x@mail.example.org"],
  ["a short email", z.email().min(8).max(30), "ann@example.org"],
  ["uuid", z.uuid(), UUID],
  ["uuidv4", z.uuidv4(), UUID],
  ["url", z.url().max(200), "https://example.org/a?b=1#c"],
  ["hostname", z.hostname(), "a-1.example.org"],
  ["datetime", z.iso.datetime(), "2024-02-29T23:59:00.123Z"],
  ["datetime with offset", z.iso.datetime({ offset: true }), "2024-01-31T10:00:00+02:00"],
  ["date", z.iso.date(), "1999-12-31"],
  ["time", z.iso.time(), "10:15"],
  ["duration", z.iso.duration(), "P1DT2H"],
  ["ipv4", z.ipv4(), "192.0.2.1"],
  ["ipv6", z.ipv6(), "2001:db8::1"],
  ["cidrv4", z.cidrv4(), "192.0.2.0/24"],
  ["base64", z.base64(), "aGk="],
  ["ulid", z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  ["e164", z.e164(), "+15555550100"],
  ["emoji", z.emoji(), "😀"],
  ["both ends", z.string().startsWith("a").endsWith("z").max(12), "a to z"],
  [
    "a slug",
    z
      .string()
      .regex(/^[a-z]+(-[a-z]+)*$/)
      .min(3)
      .max(80),
    "a-slug",
  ],
  ["a password", z.string().regex(/^(?=.*[A-Z])(?=.*\d).{8,}$/), "horse Battery 9"],
  ["a multiple", z.int().multipleOf(15), 1440],
  ["a price", z.number().positive().max(1e6).multipleOf(0.01), 19.99],
  ["a record of an enum", z.record(z.enum(["a", "b"]), z.boolean()), { a: true, b: false }],
  ["never", z.union([z.never(), z.boolean()]), true],
])("zod's schema for %s allows a usual value, and zod accepts random ones", (_, type, usual) => {
  const json_schema = z.toJSONSchema(type);
  expect(createAcceptor({ type: "json_schema", json_schema })(JSON.stringify(usual))).toBe(true);

  const start = compileFormat({ type: "json_schema", json_schema });
  const random = seededRandom(1);
  const texts = Array.from({ length: 100 }, () => {
    const constraint = start();
    const bytes: number[] = [];
    while (true) {
      const allowed = [...Array(EOS + 1).keys()].filter((id) => isAllowed(constraint, id));
      const id = allowed[Math.floor(random() * allowed.length)];
      if (id === EOS) return Buffer.from(bytes).toString();
      constraint.accept(id);
      bytes.push(id);
    }
  });
  expect(texts.filter((text) => !type.safeParse(JSON.parse(text)).success)).toEqual([]);
  // Ajv divides in binary, so it takes 0.07 for no multiple of 0.01.
  if (json_schema.multipleOf !== 0.01)
    expect(texts.flatMap((text) => findViolation(json_schema, text) ?? [])).toEqual([]);
});
