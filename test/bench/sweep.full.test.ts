import { expect, test } from "vitest";
import { sweepText } from "../../src/bench/sweep/formats.ts";
import { DEFAULT_MAX_TIME_S } from "../../src/bench/sweep/search.ts";
import { onQueue, sweep } from "./sweep-support.ts";

test("a search finds a cliff in concurrency to within 10%, wherever it is", () => {
  for (const slots of [1, 7, 100]) {
    const { best, capacity } = sweep({ slots, slo: { ttftMs: 50 } });
    expect(best).toBeLessThanOrEqual(slots);
    expect(best).toBeGreaterThanOrEqual(0.9 * slots);
    expect(capacity.confirmed).toBe(true);
  }
});

test("a confirming run that misses lowers the answer", () => {
  const first = sweep(onQueue(0));
  const stall = (records) => records.map((each) => ({ ...each, dueMs: each.dueMs - (each.index < 30 ? 2000 : 0) }));
  const second = sweep(onQueue(0, (records, at) => (at === first.points.length - 1 ? stall(records) : records)));
  expect(second.points.filter(({ stage }) => stage === "confirm")).toMatchObject([
    { load: second.best, meets: true },
    { load: first.best, meets: false },
  ]);
});

test("a sweep keeps to its time, and says that its answer is not confirmed", () => {
  for (const maxTimeS of [100, 200]) {
    const { elapsedS, summary } = sweep({ ...onQueue(0), maxTimeS });
    expect(elapsedS).toBeLessThan(maxTimeS);
    expect(summary).toMatch(/^Capacity is [^.]*[.\d]* requests\/s \(not confirmed\)\..* Raise --max-time\./);
  }
});

test("a server's rare errors leave the answer unconfirmed, and do not make the search endless", () => {
  const failure = { outcome: "failed", error: { cause: "http-500", message: "" } };
  const found = sweep(
    onQueue(0, (records) => records.map((each) => (each.index === 700 ? { ...each, ...failure } : each))),
  );
  expect(found.capacity.confirmed).toBe(false);
  expect(found.summary).toContain("requests failed");
  expect(found.elapsedS).toBeLessThan(DEFAULT_MAX_TIME_S);
});

test("embeddings, which have no first token, show their queue too", () => {
  const fields = { inputs: 4, chunksMs: [], outputTokens: 0, askedTokens: 0 };
  const found = sweep({ axis: "rate", slots: 1, fields, pricing: { pricePerHour: 1 } });
  expect(found.capacity).toMatchObject({ confirmed: true, load: expect.toSatisfy((load) => load > 8.5 && load < 10) });
  expect(found.summary).toMatch(/inputs\/s\. .* per million input tokens\./);
  expect(sweepText(found)).not.toMatch(/TTFT|Tokens\/s/);
});
