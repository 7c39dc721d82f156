// The real step loop over an executor that counts upward from a sequence's last token, and misbehaves on cue.
import { parentPort, workerData } from "node:worker_threads";
import { StepLoop } from "../../dist/engine/worker/step-loop.js";

const { cues, vocabSize, stepMs, recital } = workerData;
const sleep = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

function sampleAfter(token) {
  if (token === cues.noToken) return { kind: "no-token" };
  if (token === cues.failStep) throw new Error("the device fell over");
  if (token === cues.exit) process.exit(7);
  if (token === cues.hang) sleep(Infinity);
  return { kind: "token", tokenId: (token + 1) % vocabSize };
}

/** The longest start of the quotation that the sequence ends with has been said already. */
function recite({ tokens, start, length }) {
  const known = tokens.slice(0, start + length);
  const close = known.lastIndexOf(recital.quoteId);
  const script = known.slice(known.lastIndexOf(recital.quoteId, close - 1) + 1, close);
  let said = Math.min(script.length, known.length - close);
  while (script.slice(0, said).some((token, at) => token !== known[known.length - said + at])) said--;
  return { kind: "token", tokenId: script[said] ?? recital.endId };
}

const uncollected = [];
let lastSamples = [];
const executor = {
  busyMs: 0,
  submit({ chunks }) {
    const ordered = chunks.filter(({ sample }) => sample);
    const note = (chunk) => [chunk.lastTokenFromSample, chunk.tokens[chunk.start + chunk.length - 1]];
    uncollected.push(ordered.map(recital ? recite : note));
  },
  collect() {
    if (stepMs) sleep(stepMs);
    if (recital) return uncollected.shift();
    const lastTokens = uncollected.shift().map(([carried, token]) => lastSamples[carried]?.tokenId ?? token);
    lastSamples = lastTokens.map(sampleAfter);
    executor.busyMs += 1;
    return lastSamples;
  },
  close() {
    uncollected.length = 0;
  },
};
new StepLoop(parentPort, executor, workerData).listen();
parentPort.postMessage("ready");
