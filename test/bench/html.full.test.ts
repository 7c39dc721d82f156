import { pathToFileURL } from "node:url";
import { type Browser, chromium, type Page } from "playwright-core";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { comparisonPage } from "../../src/bench/html/comparison.ts";
import { overviewPage } from "../../src/bench/html/overview.ts";
import { runPage } from "../../src/bench/html/run.ts";
import { sweepPage } from "../../src/bench/html/sweep.ts";
import { Trace } from "../../src/bench/html/trace.ts";
import { buildOverview } from "../../src/bench/overview/overview.ts";
import { buildReport } from "../../src/bench/report/report.ts";
import { simulatedFleet, simulatedResult } from "./overview/support.ts";
import { BATCHERS, runOnBatcher } from "./simulated-runs.ts";
import { record, scratchFile } from "./support.ts";

const LOAD = { count: 104, concurrency: 26, input: 20, output: 40, spread: 0.3 };
const MARKUP = `</script></title><img src=x><script>document.title = "ran"</script> "'&amp; <!--`;

let browser: Browser;
beforeAll(async () => {
  browser = await chromium.launch({ executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium" });
});
afterAll(() => browser.close());

function drawn(records, { name = "model", ...options } = {}) {
  const trace = new Trace();
  for (const each of records) trace.add(each);
  const report = buildReport(records, { maxErrorRate: 0, ...options });
  const settings = { name };
  return { report, trace, model: name, setup: [["Workload", name]], settings, target: [], context: { settings } };
}

/** With no network. The test fails if the page asks for anything, or logs an error. */
async function opened(html: string): Promise<Page> {
  const url = pathToFileURL(scratchFile(html, "page.html")).href;
  const page = await browser.newPage({ offline: true });
  const troubles: string[] = [];
  page.on("pageerror", (error) => troubles.push(error.message));
  page.on("console", (message) => message.type() === "error" && troubles.push(message.text()));
  page.on("request", (request) => request.url() !== url && troubles.push(request.url()));
  onTestFinished(async () => {
    await page.close();
    expect(troubles).toEqual([]);
  });
  await page.goto(url, { timeout: 0 });
  return page;
}

/** How many pixels of each colour each drawn figure has, by title. */
function inks(page: Page) {
  return page.$$eval(".plot canvas", (canvases) => {
    const style = getComputedStyle(document.documentElement);
    const entries = canvases.map((canvas) => {
      const pixels = new Uint32Array(
        canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer,
      );
      const counts = ["amber", "blue", "violet", "red", "green"].map((name) => {
        const [, r, g, b] = /#(..)(..)(..)/.exec(style.getPropertyValue(`--${name}`));
        const wanted = Number.parseInt(`ff${b}${g}${r}`, 16);
        return [name, pixels.filter((pixel) => pixel === wanted).length];
      });
      return [canvas.closest(".plot").ariaLabel, Object.fromEntries(counts)];
    });
    return Object.fromEntries(entries);
  });
}

async function expectAllDrawn(page: Page, titles: string[]) {
  const figures = await inks(page);
  expect(Object.keys(figures).sort()).toEqual([...new Set(titles)].sort());
  expect(titles.filter((title) => !Object.values(figures[title]).some(Boolean))).toEqual([]);
  return figures;
}

/** The pairs of visible texts that cover each other in a scatter chart. */
function findOverprints(page: Page): Promise<string[]> {
  return page.$$eval(".scatter text", (all) => {
    const texts = all.filter((text) => getComputedStyle(text).visibility === "visible");
    const boxes = texts.map((text) => text.getBoundingClientRect());
    return boxes.flatMap((a, one) =>
      boxes.slice(0, one).flatMap((b, other) => {
        const [across, down] = [
          Math.min(a.right, b.right) - Math.max(a.left, b.left),
          Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top),
        ];
        return across > 1 && down > 1 ? `${texts[one].textContent} on ${texts[other].textContent}` : [];
      }),
    );
  });
}

async function timelineBox(page: Page) {
  const area = page.locator(".u-over").first();
  await area.scrollIntoViewIfNeeded();
  return area.boundingBox();
}

test("a healthy run leads with its verdict, and draws every plot", async () => {
  const series = { atMs: [0, 1000, 2000], waiting: [3, 0, 0], running: [23, 26, 9], cacheUse: [0.5, 0.5, 0.2] };
  const serverMetrics = { waiting: null, running: null, cacheUse: null, preemptions: null, series };
  const page = await opened(runPage([drawn(runOnBatcher(LOAD, BATCHERS.GPU), { serverMetrics })]));
  expect(await page.innerText("main")).toMatch(/^valid\s*Every check that could be made passed/);
  const latencies = ["TTFT", "TPOT", "ITL", "End-to-end"];
  const overTime = ["Throughput", "Concurrency", "Longest ITL", "Server's requests", "Server's KV cache"];
  const { amber, blue, violet, red } = (await expectAllDrawn(page, ["Every request", ...latencies, ...overTime]))[
    "Every request"
  ];
  expect(blue).toBeGreaterThan(5 * amber);
  expect([violet, red]).toEqual([0, 0]);
});

test("a serialised server shows as waiting, and a stall as a band that can be zoomed into", async () => {
  const serialised = await opened(runPage([drawn(runOnBatcher(LOAD, { ...BATCHERS.GPU, slots: 1 }))]));
  expect(await serialised.innerText(".verdict")).toContain("serialised");
  const { amber, blue } = (await inks(serialised))["Every request"];
  expect(amber).toBeGreaterThan(15 * blue);

  const run = drawn(runOnBatcher(LOAD, { ...BATCHERS.GPU, stall: { atMs: 1000, forMs: 3000 } }));
  const stalled = await opened(runPage([run]));
  expect(await stalled.innerText(".verdict")).toContain("stall");
  const whole = (await inks(stalled))["Every request"];
  expect(whole.violet).toBeGreaterThan(whole.blue / 2);
  const { x, y, width } = await timelineBox(stalled);
  const xAt = (seconds: number) => x + (width * seconds) / run.report.durationS;
  await stalled.mouse.move(xAt(2), y + 20);
  await stalled.mouse.down();
  await stalled.mouse.move(xAt(3), y + 20, { steps: 3 });
  await stalled.mouse.up();
  await expect.poll(async () => (await inks(stalled))["Every request"].blue, { timeout: 60_000 }).toBe(0);
  expect((await inks(stalled))["Longest ITL"].violet).toBe(0);
  await stalled.mouse.dblclick(xAt(3), y + 20);
  await expect.poll(async () => (await inks(stalled))["Every request"], { timeout: 60_000 }).toEqual(whole);
});

test("users' and servers' text stays text, in a run in which nothing completed", async () => {
  const failed = record({ outcome: "failed", error: { cause: "server", message: MARKUP }, chunksMs: [] });
  const page = await opened(runPage([drawn([failed], { name: MARKUP })]));
  expect(await page.title()).toContain(MARKUP);
  expect(await page.innerText("h1")).toBe(MARKUP);
  expect(await page.innerText(".verdict")).toContain(MARKUP);
  const { x, y, width, height } = await timelineBox(page);
  await page.mouse.move(x + width / 2, y + height / 2);
  await expect.poll(() => page.innerText("output"), { timeout: 60_000 }).toContain(MARKUP);
  expect(await page.locator("img").count()).toBe(0);
});

test("100,000 requests make a small page with few elements, on which one failure shows", async () => {
  const records = Array.from({ length: 100_000 }, (_, index) => {
    const ms = 7.31 * index;
    const fault = index === 54_321 && { outcome: "failed", error: { cause: "http-500", message: "No." } };
    return record({ index, dueMs: ms, sentMs: ms, chunksMs: [ms + 50.5, ms + 460], endMs: ms + 460, ...fault });
  });
  const html = runPage([drawn(records)]);
  expect(html.length).toBeLessThan(4e6);
  const page = await opened(html);
  expect(await page.locator("*").count()).toBeLessThan(1000);
  expect((await inks(page))["Every request"].red).toBeGreaterThan(0);
});

test("of several runs, each is drawn when it is opened", async () => {
  const runs = [0, 1].map((seed) => drawn(runOnBatcher(LOAD, BATCHERS.GPU, seed)));
  const page = await opened(runPage(runs, runs[0].report));
  const figures = await page.locator("figure").count();
  expect(await page.locator("canvas").count()).toBe(figures / 2);
  await page.click("summary:text-is('Run 2')");
  await expect.poll(() => page.locator("canvas").count(), { timeout: 60_000 }).toBe(figures);
});

test("a sweep draws its curves, with the limit on them", async () => {
  const points = [1, 4, 14, 15, 16, 17, 18, 64].map((load) => ({
    load,
    meets: load < 64,
    misses: load < 64 ? [] : [MARKUP],
    result: simulatedResult({ ...BATCHERS.GPU, slots: 16 }, { ...LOAD, concurrency: load }),
  }));
  const objective = { slo: { ttftMs: 500 }, percentile: "p99" };
  const words = { summary: MARKUP, subject: MARKUP, workload: MARKUP };
  const page = await opened(sweepPage({ ...words, axis: "concurrency", objective, knee: 16, best: 16, points }));
  expect(await page.locator(".reason").allInnerTexts()).toEqual([MARKUP]);
  const latencies = ["TTFT", "TPOT", "End-to-end latency"];
  const figures = await expectAllDrawn(page, ["Throughput", "Effective throughput", ...latencies]);
  expect(figures.TTFT.red).toBeGreaterThan(figures.TPOT.red);
  expect(await page.locator(".scatter .load").count()).toBeGreaterThan(6);
  expect(await findOverprints(page)).toEqual([]);
});

test("8 servers and 200 runs stay readable, at any width and in any view", async () => {
  const runs = simulatedFleet().map((result) => ({ result, pricePerHour: 4, gpus: 2 }));
  const overview = buildOverview(runs, { objective: { slo: { ttftMs: 300 }, percentile: "p99" } });
  const html = overviewPage(overview);
  expect(html.length).toBeLessThan(5e5);
  const page = await opened(html);
  expect(await page.innerText("main")).toMatch(/^best.* has the most throughput within the SLO/);
  const chart = page.locator("figure").first();
  expect(await chart.locator(".scatter .point, .scatter .invalid").count()).toBe(200);
  const shapes = await chart
    .locator(".legend [data-line] path")
    .evaluateAll((all) => all.map((each) => each.getAttribute("d")));
  expect(new Set(shapes).size).toBe(8);

  const { settings, best } = overview.workloads[0];
  const [ring, limit] = await Promise.all([".best", ".limit"].map((part) => chart.locator(part).boundingBox()));
  expect(ring.x + ring.width / 2).toBeLessThan(limit.x);
  await page.mouse.move(ring.x + ring.width / 2, ring.y + ring.height / 2);
  expect(await chart.locator(".tip").innerText()).toContain(`${settings[best].server} at ${settings[best].load}`);
  expect(await chart.locator(".scatter .dimmed").count()).toBe(7);
  expect(await findOverprints(page)).toEqual([]);

  await chart.locator("select").selectOption({ label: "TPOT p50" });
  expect(await chart.locator(".scatter svg").textContent()).toContain("TPOT p50 (ms)");
  expect(await chart.locator(".limit").count()).toBe(0);
  await page.setViewportSize({ width: 360, height: 700 });
  await expect
    .poll(async () => (await chart.locator(".scatter svg").boundingBox()).width, { timeout: 60_000 })
    .toBeLessThan(360);
  expect(await page.evaluate(() => document.documentElement.scrollWidth)).toBe(360);
  expect(await findOverprints(page)).toEqual([]);
});

test("labels and reasons stay text on a page of runs side by side", async () => {
  const runs = [4, 8].map((concurrency) => ({
    result: simulatedResult(BATCHERS.GPU, { ...LOAD, concurrency }),
    server: `${concurrency}${MARKUP}`,
    workload: MARKUP,
    load: MARKUP,
  }));
  const failures = [{ server: MARKUP, workload: MARKUP, load: MARKUP, reason: MARKUP }];
  const page = await opened(overviewPage(buildOverview(runs, { title: MARKUP, failures })));
  expect(await page.innerText("h1")).toBe(MARKUP);
  expect(await page.innerText(".answer")).toContain(`8${MARKUP} at ${MARKUP}`);
  expect(await page.innerText(".ranking")).toMatch(/<!--\s+failed/);
  expect(await page.locator("img").count()).toBe(0);
});

test("a run of conversations is drawn by turn, and one of embeddings has no TTFT", async () => {
  const turns = [0, 1, 2].map((turn) =>
    record({ turn, dueMs: turn, inputTokens: 10 * (turn + 1), cachedTokens: 10 * turn }),
  );
  const conversation = await opened(runPage([drawn([...turns, record({ index: 1, outcome: "cancelled" })])]));
  const figures = await inks(conversation);
  expect(Math.min(figures["TTFT by turn"].blue, figures["Prompt by turn"].amber)).toBeGreaterThan(0);
  expect(await conversation.innerText(".key")).toContain("cancelled");

  const embeddings = await opened(
    runPage([drawn([record({ inputs: 4, chunksMs: [], askedTokens: 0, outputTokens: 0 })])]),
  );
  expect(await embeddings.innerText(".tiles")).toMatch(/^Inputs\s+200/);
  expect(await embeddings.innerText("main")).not.toMatch(/TTFT|TPOT|NaN/);
});

test("a comparison shows each change against the threshold, and each run", async () => {
  const side = (...runs) => ({ value: runs[1], runs, setAside: [3] });
  const name = { label: "TTFT p50", unit: "ms", higherIsBetter: false, decision: "regression" };
  const change = {
    change: 0.2,
    interval: [0.1, 0.3],
    baseline: side(99, 100, 101, 150),
    candidate: side(118, 120, 121),
  };
  const sides = { baseline: { name: MARKUP, runs: 4 }, candidate: { name: "new", runs: 3 } };
  const verdict = { decision: "regression", summary: "Slower.", threshold: 0.05, confidence: 0.99, notes: [MARKUP] };
  const limits = [{ ...name, limit: 110, candidate: change.candidate }];
  const page = await opened(comparisonPage({ ...sides, ...verdict, figures: [{ ...name, ...change }], limits }));
  expect(await page.locator("table").nth(1).innerText()).toMatch(/at most 110\s+120\s+broken/);
  expect(await page.innerText("h1")).toBe("The candidate against the baseline");
  expect(await page.innerText("body")).toContain(MARKUP);
  expect(await page.innerText("table")).toMatch(/100\s+120\s+\+20.0%\s+\+10.0% to \+30.0%/);
  const [zero, beyond, range] = await Promise.all(
    [".zero", ".beyond", ".range"].map((part) => page.locator(part).boundingBox()),
  );
  expect((range.x - zero.x) / (beyond.x - zero.x)).toBeCloseTo(2, 1);
  await expectAllDrawn(page, ["TTFT p50"]);
});
