import { expect, test } from "vitest";
import { listSome } from "../../src/bench/words.ts";

test("a list that is cut says how many it leaves out", () => {
  expect(listSome(["a", "b"], 2)).toBe("a, b");
  expect(listSome(["a", "b", "c"], 2)).toBe("a, b and 1 more");
  expect(listSome(Array(1002).fill("a"), 2, "\n")).toBe("a\na\nand 1,000 more");
});
