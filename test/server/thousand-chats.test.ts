import { once } from "node:events";
import { Agent, request } from "node:http";
import { expect, onTestFinished, test, vi } from "vitest";
import { seededRandom } from "../../src/random.ts";
import { CHAT, eventually, scrapeMetrics, tinyServer, user } from "./support.ts";

const CLIENTS = 1000;
const BLOCKS = 48;

interface Plan {
  stream: boolean;
  settings: { seed: number; maxTokens: number; stopTokenIds: number[] };
  /** `sent` and `first-chunk` are moments; a number is the count of clients that have ended by then. */
  leaves: "never" | "sent" | "first-chunk" | number;
}

function planClients(): Plan[] {
  const random = seededRandom(4);
  const below = (limit: number) => Math.floor(random() * limit);
  return Array.from({ length: CLIENTS }, (_, seed) => ({
    stream: random() < 0.5,
    // A run of short answers leads the scheduler to admit more of the long ones that follow than there is room for.
    settings: { seed, maxTokens: 100, stopTokenIds: Array.from({ length: seed % 100 < 80 ? 100 : 1 }, (_, id) => id) },
    leaves: random() < 0.75 ? "never" : (["sent", "first-chunk", below(CLIENTS / 2)] as const)[below(3)],
  }));
}

function parseChoices(body: string, stream: boolean) {
  if (!stream) return JSON.parse(body).choices;
  const events = body.split("\n\n").slice(0, -1);
  expect(events.pop()).toBe("data: [DONE]");
  return events.flatMap((event) => JSON.parse(event.slice("data: ".length)).choices);
}

test("1,000 parallel chats on a small cache: each client that stays gets its answer and one finish, and the pool ends whole", async () => {
  const server = await tinyServer({}, { cacheBlocks: BLOCKS, cacheBlockSeqLen: 16, sessionLen: 256 });
  onTestFinished(server.close);
  const plans = planClients();
  const messages = user("你是谁");
  const expected = await server.pipe.generate(plans.map(({ settings }) => ({ messages, temperature: 1, ...settings })));
  await server.engine.reset();

  // The chats reach the engine together. Otherwise it may keep up with them, and never fill its cache.
  const held = [];
  const addRequest = vi.spyOn(server.engine, "addRequest").mockImplementation((...call) => void held.push(call));
  const countLogged = () => server.logs.filter(({ event }) => event === "request").length;
  const agent = new Agent({ keepAlive: true, maxFreeSockets: CLIENTS });
  onTestFinished(() => agent.destroy());

  const leavers = Array.from({ length: CLIENTS + 1 }, (): (() => void)[] => []);
  let ended = 0;
  async function chat({ stream, settings, leaves }: Plan): Promise<string> {
    const { seed, maxTokens: max_tokens, stopTokenIds: stop_token_ids } = settings;
    const call = request(server.url + CHAT, { method: "POST", agent });
    const leave = () => void call.destroy();
    // Nobody leaves before sending, so the server hears of every client.
    call.end(JSON.stringify({ messages, stream, seed, max_tokens, stop_token_ids }), () => {
      if (leaves === "sent" || (typeof leaves === "number" && leaves < ended)) leave();
      else if (typeof leaves === "number") leavers[leaves + 1].push(leave);
    });
    try {
      const [response] = await once(call, "response");
      if (leaves === "first-chunk") leave();
      return (await response.setEncoding("utf8").toArray()).join("");
    } finally {
      for (const each of leavers[++ended]) each();
    }
  }
  const chatting = Promise.allSettled(plans.map(chat));
  await eventually(() => expect(held.length + countLogged()).toBe(CLIENTS));
  addRequest.mockRestore();
  for (const call of held) server.engine.addRequest(...call);
  const outcomes = await chatting;

  for (const [index, { stream, leaves }] of plans.entries()) {
    if (leaves !== "never") continue;
    const outcome = outcomes[index];
    if (outcome.status === "rejected") throw outcome.reason;
    const choices = parseChoices(outcome.value, stream);
    expect(choices.map((choice) => choice.finish_reason).filter(Boolean)).toEqual([expected[index].finishReason]);
    expect(choices.map(({ delta, message }) => (delta ?? message).content).join("")).toBe(expected[index].text);
  }

  await eventually(() => expect(countLogged()).toBe(CLIENTS));
  const stats = await server.engine.stats();
  expect(stats).toMatchObject({ running: 0, waiting: 0, heldBlocks: 0 });
  expect(stats.freeBlocks + stats.cachedBlocks).toBe(BLOCKS);
  expect(stats.preemptions).toBeGreaterThan(0);
  const metrics = await scrapeMetrics(server.url);
  expect(metrics).toMatchObject({ "vllm:num_requests_waiting": 0, "vllm:num_preemptions_total": stats.preemptions });
  const [stop, length, abort] = ["stop", "length", "abort"].map(
    (reason) => metrics[`vllm:request_success_total{${reason}}`],
  );
  expect(stop + length + abort).toBe(held.length);
});
