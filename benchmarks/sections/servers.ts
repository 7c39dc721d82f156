// The engines that have an OpenAI server, under our load client and under vLLM's.
import { type Measured, TOOLS } from "../client/tools.ts";
import { launchServer } from "../engines/process.ts";
import { bestSetting } from "../settings.ts";
import { engineNames, type Section } from "./section.ts";

const SIZES = { streams: 16, requests: 32, inputTokens: 128, outputTokens: 64 };
/** Prompts are made as text, and may come to more tokens than were asked for. */
const LONGEST = 512;
const CLIENTS = { llmbench: "llmbench stress", vllm: "vllm bench serve" } as const;

export const servers: Section = async ({ subject, engines }) => {
  const entrants = (await engines()).filter((engine) => engine.server);
  const rows = Object.entries(CLIENTS).map(([tool, name]) => ({ tool, name, results: [] as Measured[] }));
  for (const engine of entrants) {
    const setting = await bestSetting(engine, { prefill: SIZES.inputTokens, batch: SIZES.outputTokens });
    const capacity = { slots: SIZES.streams, longest: LONGEST, total: SIZES.streams * LONGEST };
    const { url, stop } = await launchServer((port) => engine.server?.(setting, capacity, port) as never);
    try {
      const { data } = (await (await fetch(`${url}/v1/models`)).json()) as { data: [{ id: string }] };
      const load = { url, model: data[0].id, tokenizer: subject.folder, route: "completions", ...SIZES } as const;
      await TOOLS.llmbench({ ...load, streams: 4, requests: 4, outputTokens: 4 });
      for (const { tool, results } of rows) results.push(await TOOLS[tool as keyof typeof CLIENTS](load));
    } finally {
      await stop();
    }
  }
  const notes = rows.flatMap(({ name, results }) =>
    results.flatMap(({ completed, errors = [] }, index) =>
      completed < SIZES.requests
        ? `${entrants[index]?.name} completed ${completed} of ${SIZES.requests} for ${name}. ${[...new Set(errors)].join(" ")}`
        : [],
    ),
  );
  return {
    title: `${subject.name}, output tokens a second`,
    columns: engineNames(entrants),
    rows: rows.map(({ name, results }) => ({
      name: `Served, by ${name}`,
      rounds: [{ metrics: results.map((each) => each.outputTokensPerS) }],
    })),
    better: "higher",
    notes,
  };
};
