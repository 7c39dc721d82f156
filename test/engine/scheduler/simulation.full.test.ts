import { expect, test } from "vitest";
import { runChaos } from "./chaos.ts";
import { LOOPS } from "./simulation.ts";

test.each(Array.from({ length: 15 }, (_, index) => 1000 + 100 * index))("a hundred seeds from %i", (first) => {
  for (let seed = first; seed < first + 100; seed++) {
    for (const [loop, turn] of LOOPS) expect(() => runChaos(seed, 300, turn), `seed ${seed}, ${loop}`).not.toThrow();
  }
});
