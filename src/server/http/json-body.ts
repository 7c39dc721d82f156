import { messageOf } from "../../errors.ts";
import { LIMITS } from "../limits.ts";
import { Refusal } from "../refusal.ts";

function checkStructure(text: string): void {
  const mark = /[{[:]/g;
  for (let marks = 1; mark.test(text); marks++) {
    if (marks <= LIMITS.bodyStructure) continue;
    throw new Refusal(
      "too-large",
      `The body has more than ${LIMITS.bodyStructure} of the characters {, [ and :, which is the limit. Split the request.`,
    );
  }
}

export function parseJsonBody(text: string): unknown {
  if (text.length > LIMITS.bodyStructure) checkStructure(text);
  try {
    return text === "" ? undefined : JSON.parse(text);
  } catch (error) {
    throw new Refusal("invalid", `The body is not JSON: ${messageOf(error)}.`);
  }
}
