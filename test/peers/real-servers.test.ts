import { join } from "node:path";
import { expect, test } from "vitest";
import { makesSuspect } from "../../src/bench/report/findings/findings.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { stress } from "../cli/stress-support.ts";
import { BIN } from "../cli/support.ts";
import { tinyModel } from "../support/tiny-model.ts";
import { peerProgram } from "./install.ts";
import { runPeer } from "./run.ts";
import { started } from "./serve.ts";

/** Each gives a command line, and the counter on its /metrics of the tokens that it has generated. */
const SERVERS = {
  async "llama.cpp"() {
    const model = join(scratchFolder(), "tiny.gguf");
    await runPeer("gguf", "python", [packagePath("test/peers/tiny_gguf.py"), model]);
    const program = await peerProgram("llama.cpp", "llama-server");
    return [[program, "-m", model, ..."-t 1 -np 4 -c 4096 --metrics".split(" ")], "llamacpp:tokens_predicted_total"];
  },
  async vllm() {
    const flags = "--dtype bfloat16 --enforce-eager --max-model-len 1024 --model".split(" ");
    const command = [await peerProgram("vllm"), "-m", "vllm.entrypoints.openai.api_server", ...flags];
    return [[...command, tinyModel("llama3")], "vllm:generation_tokens_total"];
  },
  llmbench: async () => [[process.execPath, BIN, "serve", tinyModel("llama3")], "vllm:generation_tokens_total"],
};

test.each(Object.keys(SERVERS))(
  "stress finds %s, and counts the tokens that the server's own metrics do",
  async (software) => {
    const [command, counter] = await SERVERS[software]();
    const url = await started(command);
    const load = "-c 6 -n 12 --dataset random:in=20,out=8 --temperature 0";
    const ways = [
      ["", "openai-completions"],
      ["/v1/chat/completions", "openai-chat"],
      ["/v1", "openai-chat", "--protocol openai-chat --no-stream"],
    ];
    for (const [path, protocol, more = []] of ways) {
      const { status, stdout, stderr, result } = await stress(url + path, load, more);
      expect(status, stdout + stderr).toBe(0);
      expect(result).toMatchObject({
        requests: { completed: 12, failed: 0 },
        tokens: { output: 12 * 8 },
        tokenSources: { output: { usage: 12 } },
        settings: { software, protocol },
      });
      expect(result.serverMetrics).not.toBeNull();
      // A tiny model is fast enough to outrun the client on a busy machine, which says nothing of the server's counts.
      const doubts = result.findings.filter(makesSuspect).map(({ code }) => code);
      expect(doubts.filter((code) => code !== "client-lag" && code !== "buffered-stream")).toEqual([]);
    }
    // Each run sent one more request, as its check.
    const page = await (await fetch(`${url}/metrics`)).text();
    expect(Number(new RegExp(`^${counter}\\S* (\\S+)`, "m").exec(page)[1])).toBe(ways.length * 13 * 8);

    const { status, records } = await stress(url, "-c 1 -n 1 --temperature 0", ["--prompt", "so long ".repeat(5000)]);
    expect([status, records[0].error]).toEqual([
      1,
      { cause: "http-400", message: expect.stringMatching(/context|session/) },
    ]);
  },
);
