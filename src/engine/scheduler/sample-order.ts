import { uniformAt } from "../../random.ts";
import type { SampleRequest } from "../executor.ts";
import { outputLength, type Request } from "./request.ts";
import type { Sequence } from "./sequence.ts";

const NOTHING_BANNED: readonly number[] = [];

export function sampleRequest(request: Request, { tokens, length }: Sequence): SampleRequest {
  const { params, seed, minTokens, stopTokenIds } = request.spec;
  const produced = outputLength(request);
  const badTokens = request.badWords?.bannedAfter(tokens, length) ?? NOTHING_BANNED;
  return {
    params: request.search?.params ?? params,
    uniform: uniformAt(seed, produced),
    banned: produced < minTokens ? [...stopTokenIds, ...badTokens] : badTokens,
  };
}

/** Whether its next step cannot be planned while a sample of it is in flight. */
export function needsItsSamples({ search, badWords }: Request): boolean {
  return search !== undefined || (badWords?.dependOnTokens ?? false);
}
