import { Argument, Command, Option } from "commander";
import { fetchTokenizer } from "../../src/bench/run/tokenizer.ts";
import { peerProgram } from "../../test/peers/install.ts";
import { ACCURACY_CASES, accuracy } from "./accuracy.ts";
import { agreement } from "./agreement.ts";
import { type Outcome, outcomeText, TOKENIZER } from "./outcome.ts";
import { help, million, overload, slowStreams } from "./scale.ts";

const PEERS = ["vllm", "guidellm", "aiperf"] as const;
const ALONE = { overload, "slow-streams": slowStreams, million, help };
const NAMES = [...Object.keys(ACCURACY_CASES), ...Object.keys(ALONE)];

const command = new Command("npm run bench:client --")
  .addArgument(new Argument("[cases...]", "which to run").choices(NAMES).default(NAMES, "all"))
  .addOption(new Option("--peers <names...>", "the tools to run beside ours").choices(PEERS).default(PEERS))
  .option("--no-peers", "run ours alone")
  .option("--agreement <url>", `compare with vllm bench serve on a server of ${TOKENIZER}, in place of the cases`)
  .parse();
const flags = command.opts<{ peers: (typeof PEERS)[number][] | false; agreement?: string }>();
const peers = flags.agreement ? (["vllm"] as const) : flags.peers || [];

function outcomeOf(name: string): Promise<Outcome> {
  if (flags.agreement) return agreement(flags.agreement);
  const work = ACCURACY_CASES[name];
  return work ? accuracy(work, [...peers]) : ALONE[name as keyof typeof ALONE]();
}

// The other tools run offline, and nothing is installed while another is timed.
if (peers.length > 0) await (await fetchTokenizer(TOKENIZER, { onProgress: () => {}, warn: console.error })).close();
await Promise.allSettled(peers.map((peer) => peerProgram(peer)));
for (const name of flags.agreement ? ["agreement"] : (command.processedArgs[0] as string[])) {
  const outcome = await outcomeOf(name);
  console.log(`## ${name}\n\n${outcomeText(outcome)}`);
  if (!outcome.checks.every(({ met }) => met)) process.exitCode = 1;
}
