import { type Command, Option } from "commander";
import { PROTOCOL_NAMES } from "../../bench/targets/protocols.ts";
import { DATASET_HELP } from "./dataset.ts";
import { workers } from "./load.ts";
import { addSamplingFlags } from "./sampling.ts";
import { collected, integer, oneOf, seconds, someText } from "./values.ts";

const PROTOCOLS = [...new Set(PROTOCOL_NAMES.flatMap((name) => [name.replace(/-.*/, ""), name]))];

/** Flags that may hold a secret are parsed later, because commander prints any value that it refuses. */
export function addServerFlags(command: Command): void {
  command
    .optionsGroup("Server:")
    .requiredOption("--url <url>", "http, https or grpc: a base, one ending in /v1, or a full route")
    .option("--protocol <name>", `${PROTOCOLS.join(", ")} (default: found by asking)`, oneOf(PROTOCOLS))
    .option("--model <name>", "needed where the server has several; replaces each record's own", someText)
    .option("--tokenizer <model>", "a folder or hub id; makes lengths exact, and counts what the server doesn't")
    .addOption(
      new Option(
        "--api-key <key>",
        "the server's key; OPENAI_API_KEY and ANTHROPIC_API_KEY go only to their own hosts",
      ).env("LLMBENCH_API_KEY"),
    )
    .option("-H, --header <line>", '"Name: value"; may be repeated', collected(String))
    .option("--insecure", "accept any TLS certificate")
    .option("--no-keep-alive", "open a connection for each request, and time it")
    .option("--timeout <s>", "fail a request after this long without a byte", seconds, 300)
    .option("--metrics-url <url>", "the server's Prometheus page (default: /metrics beside its routes)")
    .option("--workers <n>", "threads that send (default: by the load, up to half the cores)", workers);
  addSamplingFlags(command, {});
  command
    .option("--stop <text>", "end an answer at this text; may be repeated", collected(someText))
    .option("--stop-token-id <id>", "end an answer at this token; may be repeated", collected(integer(0)))
    .option("--no-ignore-eos", "let the model end its answers")
    .option("--no-stream", "ask for each answer in one piece")
    .option("--extra-body <json>", "more fields for each request; null removes one");
}

export function addPromptFlags(command: Command): void {
  command
    .optionsGroup("Dataset:")
    .option("--dataset <source>", `${DATASET_HELP} (default: 128 words in, 128 tokens out)`)
    .addOption(new Option("--prompt <text>", "send this very text each time").conflicts("dataset"))
    .option("--inputs-per-request <n>", "texts in each embeddings or rerank request (default: 1)", integer(1, 10_000));
}
