import { existsSync } from "node:fs";
import { isIP } from "node:net";
import { type Command, InvalidArgumentError, Option } from "commander";
import { PARSER_NAMES } from "../engine/chat/families.ts";
import { InputError } from "../errors.ts";
import { DEFAULT_MAX_QUEUE } from "../server/limits.ts";
import { exitingWith } from "./exit.ts";
import { addEngineFlags } from "./flags/engine.ts";
import { integer, oneOf } from "./flags/values.ts";
import type { ServeFlags } from "./run/serve.ts";

const EXAMPLE = "llmbench serve HuggingFaceTB/SmolLM2-135M-Instruct";
const EXAMPLES = `
Examples:
  ${EXAMPLE}
  llmbench serve ./model --host 0.0.0.0 --port 8000 --model-name chat --api-keys KEY

vLLM's --served-model-name and --max-model-len are --model-name and --session-len here.
lmdeploy's --server-name and --server-port are --host and --port.

SIGTERM or Ctrl-C lets open requests finish; a second one ends them with an error.`;

function notEmpty(text: string): string {
  if (text.trim() === "") throw new InvalidArgumentError("It must not be empty.");
  return text;
}

function host(text: string): string {
  if (isIP(text) || /^[\w.-]+$/.test(text)) return text;
  throw new InvalidArgumentError("It must be a bare name or address, such as 0.0.0.0 or ::1. The port goes in --port.");
}

const commaSeparated = (text: string) => text.split(",").map((item) => item.trim());

function apiKeys(text: string, earlier: string[] = []): string[] {
  const keys = commaSeparated(text).filter(Boolean);
  if (keys.length > 0 && keys.every((key) => /^[!-~]+$/.test(key))) return [...earlier, ...keys];
  // Commander's own error would print the keys.
  throw new InputError(
    "--api-keys and LLMBENCH_API_KEYS take one or more keys, separated by commas, in ASCII without spaces. " +
      "For a server without keys, set neither.",
  );
}

/**
 * lmdeploy separates keys with spaces. Here the second key would be read as the model, then sent to the hub and
 * printed.
 */
function refuseKeyAsModel(given: string, args: string[]): void {
  const followsKeys = args.some((arg, index) => arg === "--api-keys" && args[index + 2] === given);
  if (followsKeys && !given.includes("/") && !existsSync(given)) {
    throw new InputError(
      "Separate the keys of --api-keys with commas. If the word after them is the model, put it first.",
    );
  }
}

function origins(text: string, earlier: string[] = []): string[] {
  const given = commaSeparated(text).map((origin) => origin.replace(/\/$/, "").toLowerCase());
  if (given.every((origin) => origin === "*" || /^[a-z][\w+.-]*:\/\/[^/*\s]+$/.test(origin)))
    return [...earlier, ...given];
  throw new InvalidArgumentError("It must be * or origins like https://chat.example.com, separated by commas.");
}

/** Each is spelled as a URL spells its host. */
function mediaDomains(text: string, earlier: string[] = []): string[] {
  const hosts = commaSeparated(text).map((given) => {
    const [, name, port = ""] = /^([\p{L}\p{N}_.-]+|\[[\da-f:.]+\])(:\d{1,5})?$/iu.exec(given) ?? [];
    if (name && URL.canParse(`http://${given}`)) return new URL(`http://${name}`).hostname + port;
    throw new InvalidArgumentError("It must be hosts like images.example.com or 10.0.0.5:8080, separated by commas.");
  });
  return [...earlier, ...hosts];
}

export function addServeCommand(program: Command): void {
  const command = program
    .command("serve")
    .summary("Serve a model")
    .description("Serve a model to OpenAI, lmdeploy, Triton and DeepSpeed-MII clients")
    .argument("[model]", "a Hugging Face folder or hub id (default: LLMBENCH_MODEL)")
    .optionsGroup("Server:")
    .option("--host <address>", "the address to listen on; 0.0.0.0 for all", host, "127.0.0.1")
    .option("--port <n>", "the HTTP port; 0 for any free one", integer(0, 65535), 23333)
    .option("--grpc-port <n>", "the port of Triton's and MII's gRPC calls (default: no gRPC)", integer(0, 65535))
    .option("--model-name <name>", "what clients call the model (default: the model as given)", notEmpty)
    .addOption(
      new Option("--api-keys <keys>", "comma-separated keys, one of which each client must send")
        .env("LLMBENCH_API_KEYS")
        .argParser(apiKeys),
    )
    .option("--allow-origins <origins>", "web pages that may call the server, or * (default: localhost's)", origins)
    .option(
      "--allowed-media-domains <hosts>",
      "hosts that image URLs may be fetched from (default: none)",
      mediaDomains,
    )
    .option("--max-queue <n>", "sequences that may wait beyond a full batch", integer(0), DEFAULT_MAX_QUEUE)
    .option(
      "--generation-config <mode>",
      "auto: take sampling defaults from generation_config.json; none or vllm: don't",
      oneOf(["auto", "none", "vllm"]),
      "auto",
    )
    .option(
      "--tool-call-parser <name>",
      "the model's format for tool calls (default: auto)",
      oneOf(PARSER_NAMES.toolCall),
    )
    .option(
      "--reasoning-parser <name>",
      "its format for reasoning; none leaves that in the text (default: auto)",
      oneOf(PARSER_NAMES.reasoning),
    )
    .option("--log-prompts", "put each request's prompts in its log line")
    .addHelpText("after", EXAMPLES);
  addEngineFlags(command);
  command.action(
    exitingWith(async (given: string | undefined, flags: ServeFlags) => {
      if (given !== undefined) refuseKeyAsModel(given, program.args);
      const model = given ?? process.env.LLMBENCH_MODEL;
      if (!model) throw new InputError(`Name a model, or set LLMBENCH_MODEL. For example:\n  ${EXAMPLE}`);
      const { runServe } = await import("./run/serve.ts");
      return runServe(model, flags);
    }),
  );
}
