// 8-bit and 4-bit weights beside our own 16 bits, and beside llama.cpp's Q8_0 and Q4_0.
import { CASES } from "../cases.ts";
import { contest } from "../contest.ts";
import { llamaCpp } from "../engines/llama-cpp.ts";
import { llmbench } from "../engines/llmbench.ts";
import { sampleRequests } from "../requests.ts";
import { conversationRow } from "./conversations.ts";
import { engineNames, type Section } from "./section.ts";

/** Speed does not depend on the weights' values, so random ones stand in for a 4-bit release of the model. */
const FOUR_BITS = { modelFormat: "awq", dummyWeights: true };

export const quantized: Section = async ({ subject, dataset, numPrompts, rounds, peer }) => {
  const engines = [
    llmbench(subject, "16 bits"),
    llmbench(subject, "int8", { quantize: "int8" }),
    llmbench(subject, "4 bits", FOUR_BITS),
    llmbench(subject, "4 bits, int8 head", { ...FOUR_BITS, quantize: "int8" }),
  ];
  for (const format of peer ? (["q8_0", "q4_0"] as const) : []) {
    engines.push(await llamaCpp(subject, `llama.cpp ${format.toUpperCase()}`, [format]));
  }
  const rows = await contest(engines, CASES, rounds);
  rows.push(await conversationRow(engines, await sampleRequests(subject.folder, dataset, numPrompts)));
  return { title: `${subject.name} quantised, tokens a second`, columns: engineNames(engines), rows };
};
