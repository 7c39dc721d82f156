// The real step loop over an executor that counts upward from a sequence's last token, and misbehaves on cue.
import { parentPort, workerData } from "node:worker_threads";
import { PULSE } from "../../dist/engine/worker/messages.js";
import { StepLoop } from "../../dist/engine/worker/step-loop.js";

const { heartbeat, cues, vocabSize } = workerData;
const sleep = (ms) => Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, ms);

function sampleAfter(token) {
  if (token === cues.noToken) return { kind: "no-token" };
  if (token === cues.failStep) throw new Error("the device fell over");
  if (token === cues.exit) process.exit(7);
  if (token === cues.hang) sleep(Infinity);
  return { kind: "token", tokenId: (token + 1) % vocabSize };
}

let lastTokens = [];
const executor = {
  submit({ chunks }) {
    lastTokens = chunks.filter(({ sample }) => sample).map(({ tokens, start, length }) => tokens[start + length - 1]);
  },
  collect() {
    Atomics.add(heartbeat, PULSE, 1);
    return lastTokens.map(sampleAfter);
  },
  close() {
    lastTokens = [];
  },
};
new StepLoop(parentPort, executor, workerData).listen();
parentPort.postMessage("ready");
