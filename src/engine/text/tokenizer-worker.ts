import { parentPort, workerData } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import { type Encoder, openEncoder } from "./encoder.ts";
import { type JobMessage, OPENING_ID, type Reply } from "./protocol.ts";

const reply = (message: Reply) => parentPort?.postMessage(message);

function failure(id: number, error: unknown): Reply {
  return { id, kind: error instanceof InputError ? "input-error" : "error", message: messageOf(error) };
}

function answer(encoder: Encoder, { id, job }: JobMessage): Reply {
  try {
    const value =
      "messages" in job
        ? encoder.encodeChat(job.messages, job.variables)
        : encoder.encode(job.text, job.addSpecialTokens);
    return { id, kind: "done", value };
  } catch (error) {
    return failure(id, error);
  }
}

try {
  const encoder = await openEncoder(workerData);
  parentPort?.on("message", (message: JobMessage) => reply(answer(encoder, message)));
  reply({ id: OPENING_ID, kind: "done", value: encoder.facts });
} catch (error) {
  reply(failure(OPENING_ID, error));
}
