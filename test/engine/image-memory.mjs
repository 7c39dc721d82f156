// Prints the peak memory of a process that sends distinct images through one call.
// image-memory.mjs MODEL PNG CALL COUNT PADDING_KIB
import { readFileSync } from "node:fs";
import { pipeline } from "llmbench";

const [model, file, call, count, paddingKib] = process.argv.slice(2);
const png = readFileSync(file);

function* prompts() {
  for (let index = 0; index < Number(count); index++) {
    // Bytes after a PNG's end change only its hash, so each copy is decoded and encoded.
    const image = Buffer.concat([png, Buffer.from(`${index}`.padEnd(1024 * paddingKib))]);
    yield { messages: [{ role: "user", content: [{ type: "image", image }] }] };
  }
}

const pipe = await pipeline(model, { threads: 1, prefixCacheTokens: 4096 });
const settings = { maxTokens: 2, ignoreEos: true };
let finished = 0;
const tally = (result) => (finished += Number(result?.finishReason === "length"));
if (call === "generate") (await pipe.generate(prompts(), settings)).forEach(tally);
else for await (const { result } of pipe.stream(prompts(), settings)) tally(result);
console.log(JSON.stringify({ finished, peakKib: process.resourceUsage().maxRSS }));
