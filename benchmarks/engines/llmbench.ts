import { flagName } from "../../src/engine/options.ts";
import { pipeline } from "../../src/index.ts";
import { BIN } from "../client/tools.ts";
import { closedLoop, type Engine, type ModelUnderTest, type Setting } from "./engine.ts";

/** Through the public API, so sampling and detokenizing are in its metrics. */
export function llmbench(
  { name: model, folder, threads }: ModelUnderTest,
  name = "llmbench",
  options: Setting = {},
): Engine {
  const own = { ...options, backend: "cpu", threads } as const;
  const flags = Object.entries(own).flatMap(([key, value]) => [flagName(key), `${value}`]);
  return {
    name,
    model,
    settings: [{}],
    splitsPrompts: true,
    async start(_, { longest, stepTokens }) {
      const step = stepTokens && { numTokensPerIter: stepTokens, maxBatchSize: stepTokens };
      const pipe = await pipeline(folder, { ...own, ...step, sessionLen: longest });
      return {
        run: closedLoop(async ({ promptIds, outputTokens }) => {
          const [result] = await pipe.generate({ tokenIds: promptIds }, { maxTokens: outputTokens, ignoreEos: true });
          return result?.tokenTimesMs ?? [];
        }),
        stop: () => pipe.close(),
      };
    },
    firstToken: () => ({
      program: process.execPath,
      args: [BIN, "generate", folder, "The capital of France is", "--raw", "--max-tokens", 1, ...flags],
    }),
    server: (_, __, port) => ({ program: process.execPath, args: [BIN, "serve", folder, "--port", port, ...flags] }),
  };
}
