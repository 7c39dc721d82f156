import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { createInterface } from "node:readline";
import { createParser } from "eventsource-parser";
import { Pool } from "undici";
import { packagePath } from "../../src/paths.ts";
import { modelFixture, writeModel } from "../../test/support/tiny-model.ts";
import { note } from "../cases.ts";

interface Reply {
  choices?: { finish_reason: string | null }[];
  usage?: { prompt_tokens: number; completion_tokens: number };
  error?: { message: string };
}

export interface CompletionRequest {
  route: "/v1/completions" | "/v1/chat/completions";
  /** The prompt or the messages, and any other fields. */
  fields: object;
  outputTokens: number;
  stream: boolean;
}

/** Serves a one-layer model with random weights, which on one core makes tokens at least as fast as a GPU. */
export async function spawnFastServer() {
  const fixture = modelFixture("llama3");
  const heads = { num_attention_heads: 1, num_key_value_heads: 1, head_dim: 16 };
  const sizes = { ...heads, num_hidden_layers: 1, hidden_size: 16, intermediate_size: 16 };
  const folder = mkdtempSync(join(tmpdir(), "llmbench-bench-"));
  process.once("exit", () => rmSync(folder, { recursive: true }));
  writeModel(folder, { ...fixture, config: { ...fixture.config, ...sizes }, tensors: [] });
  return spawnServer(folder, ["--dummy-weights", "--backend", "cpu", "--threads", 1, "--model-name", "fast"]);
}

/** Starts `llmbench serve` in a child process, with a client that checks each response. */
export async function spawnServer(model: string, flags: (string | number)[], env: NodeJS.ProcessEnv = {}) {
  const args = [packagePath("bin/llmbench.js"), "serve", model, "--port", "0", ...flags.map(String)];
  const child = spawn(process.execPath, args, { env: { ...process.env, LLMBENCH_API_KEYS: undefined, ...env } });
  process.once("exit", () => child.kill("SIGKILL"));
  const exited = once(child, "close");
  // Logging stays on, as by default. Request lines are hidden, since a failure shows in the response.
  createInterface(child.stderr).on("line", (line) => /"level":"info"|"event":"request"/.test(line) || note(line));
  const [started] = await Promise.race([once(child.stdout, "data"), exited]);
  const url = /http:\/\/\S+/.exec(String(started))?.[0];
  if (!url) throw new Error("The server did not start.");
  const pool = new Pool(url);

  function post({ route, fields, outputTokens, stream }: CompletionRequest) {
    const length = { max_tokens: outputTokens, ignore_eos: true };
    const body = JSON.stringify({ ...fields, ...length, stream, stream_options: { include_usage: true } });
    return pool.request({ path: route, method: "POST", body });
  }

  return {
    url,
    child,

    /** Gives the prompt's token count. Throws unless the output is complete and finishes exactly once. */
    async complete(request: CompletionRequest): Promise<number> {
      const { statusCode, body } = await post(request);
      if (statusCode !== 200) throw new Error(`Status ${statusCode}: ${await body.text()}`);
      let [finishes, done] = [0, !request.stream];
      let usage: Reply["usage"];
      const read = (reply: Reply) => {
        if (reply.error) throw new Error(reply.error.message);
        if (reply.choices?.[0]?.finish_reason) finishes++;
        usage = reply.usage ?? usage;
      };
      if (request.stream) {
        const parser = createParser({
          onEvent({ data }) {
            done = data === "[DONE]";
            if (!done) read(JSON.parse(data));
          },
        });
        const decoder = new TextDecoder();
        for await (const bytes of body) parser.feed(decoder.decode(bytes, { stream: true }));
      } else {
        read((await body.json()) as Reply);
      }
      if (done && finishes === 1 && usage?.completion_tokens === request.outputTokens) return usage.prompt_tokens;
      throw new Error(
        `An answer of ${request.outputTokens} tokens ended as ${JSON.stringify({ done, finishes, usage })}`,
      );
    },

    /** Disconnects at the first token. */
    async disconnectEarly(request: CompletionRequest): Promise<void> {
      (await post({ ...request, stream: true })).body.on("error", () => {}).destroy();
    },

    /** The first sample of a metric. */
    async metric(name: string): Promise<number> {
      const text = await (await pool.request({ path: "/metrics", method: "GET" })).body.text();
      return Number(new RegExp(`^${name}\\{.*\\} (\\S+)$`, "m").exec(text)?.[1]);
    },

    /** Gives the exit status. */
    async stop(): Promise<number | null> {
      child.kill("SIGTERM");
      const [status] = await exited;
      await pool.destroy();
      return status;
    },
  };
}
