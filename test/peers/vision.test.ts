import { execFileSync } from "node:child_process";
import { join } from "node:path";
import sharp from "sharp";
import { expect, test } from "vitest";
import { openModel } from "../../src/engine/models/open.ts";
import { pipeline } from "../../src/index.ts";
import { packagePath } from "../../src/paths.ts";
import { scratchFolder } from "../bench/support.ts";
import { peerProgram } from "./install.ts";

const MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct";
const NEW_TOKENS = 32;
const QUESTION = "Describe the shapes in this picture.";
/** A wide picture makes only one row of tiles, which keeps PyTorch's share short. */
const PICTURE = `<svg xmlns="http://www.w3.org/2000/svg" width="401" height="97">
  <rect width="401" height="97" fill="white"/><circle cx="70" cy="48" r="38" fill="red"/>
  <rect x="160" y="12" width="74" height="74" fill="blue"/><polygon points="290,86 330,10 370,86" fill="green"/></svg>`;

/** `tie` is how close two logits may be for either token to count as the best. */
const RUNS = [
  { dtype: "float32", tie: 0.001 },
  { dtype: "auto", tie: 0.05 },
] as const;

test("SmolVLM's greedy tokens about an image are transformers' in f32, ties aside", async () => {
  const image = join(scratchFolder(), "shapes.png");
  await sharp(Buffer.from(PICTURE)).removeAlpha().toFile(image);
  const content = [
    { type: "image", image },
    { type: "text", text: QUESTION },
  ] as const;
  const results = [];
  for (const { dtype } of RUNS) {
    const engine = await pipeline(MODEL, { dtype });
    const sampling = { maxTokens: NEW_TOKENS, ignoreEos: true, logprobs: 0 };
    results.push(...(await engine.generate([{ messages: [{ role: "user", content }] }], sampling)));
    await engine.close();
  }
  expect(results.map(({ tokenIds, error }) => error ?? tokenIds.length)).toEqual(RUNS.map(() => NEW_TOKENS));

  const folder = (await openModel(MODEL)).tokenizerFolder;
  const input = JSON.stringify({ folder, image, text: QUESTION, answers: results.map(({ tokenIds }) => tokenIds) });
  // vLLM's environment has Pillow and torchvision, which the processor needs.
  const python = await peerProgram("vllm");
  const verdicts = JSON.parse(
    execFileSync(python, [packagePath("test/peers/vision_peer.py")], { input, encoding: "utf8" }),
  );
  for (const [run, { dtype, tie }] of RUNS.entries()) {
    const { promptTokens, shortfalls, logprobs } = verdicts[run];
    const error = Math.max(...results[run].logprobs.map(({ logprob }, at) => Math.abs(logprob - logprobs[at])));
    const same = shortfalls.filter((gap) => gap === 0).length;
    console.info(`${dtype}: ${same} of ${NEW_TOKENS} tokens are the same; log-probabilities err by ${error}`);
    expect(results[run].promptTokens).toBe(promptTokens);
    expect(Math.max(...shortfalls)).toBeLessThan(tie);
    expect(error).toBeLessThan(2.5 * tie);
  }
});
