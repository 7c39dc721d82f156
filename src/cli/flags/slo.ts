import { InvalidArgumentError } from "commander";
import type { Slo } from "../../bench/report/slo.ts";
import { parseDuration } from "./values.ts";

/** The limits of MLPerf Inference's Server and Interactive scenarios, for Llama 3.1 8B and Llama 2 70B. */
export const SLO_PRESETS = new Map([
  ["mlperf-8b", "ttft:2000,tpot:100"],
  ["mlperf-8b-interactive", "ttft:500,tpot:30"],
  ["mlperf-70b", "ttft:2000,tpot:200"],
  ["mlperf-70b-interactive", "ttft:450,tpot:40"],
]);
export const PRESET_NAMES = [...SLO_PRESETS.keys()].join(", ");

/** `e2el` is vLLM's spelling. */
const SLO_KEYS = new Map<string, keyof Slo>([
  ["ttft", "ttftMs"],
  ["tpot", "tpotMs"],
  ["e2e", "e2eMs"],
  ["e2el", "e2eMs"],
]);

export interface Bound {
  name: string;
  /** In milliseconds where a unit was given. NaN where the text is no bound. */
  value: number;
  isTime: boolean;
  /** Where the text says which way it bounds. */
  sign: "<" | ">" | undefined;
}

/** Takes apart a list such as `ttft:500,e2e<10s`, which may name presets. */
export function boundsIn(text: string): Bound[] {
  return text
    .toLowerCase()
    .trim()
    .replace(/\s*([:=<>]+)\s*/g, "$1")
    .replace(/(\d)\s+(m?s|m|min|h)\b/g, "$1$2")
    .split(/[\s,]+/)
    .flatMap((part) => SLO_PRESETS.get(part)?.split(",") ?? part)
    .map((part) => {
      const [, name = "", sign, amount = "", unit] =
        /^([\w.-]+)(?:[:=]|([<>])=?)(\d*\.?\d+([a-z]+)?)$/.exec(part) ?? [];
      return { name, value: parseDuration(amount, "ms"), isTime: unit !== undefined, sign: sign as Bound["sign"] };
    });
}

export function slo(text: string, earlier: Slo = {}): Slo {
  const limits = { ...earlier };
  for (const { name, value, sign } of boundsIn(text)) {
    const key = SLO_KEYS.get(name);
    if (!key || !(value > 0) || sign === ">") {
      throw new InvalidArgumentError(
        `It must be limits above 0 on ttft, tpot or e2e, like ttft:500,tpot:50,e2e:10s, or one of ${PRESET_NAMES}.`,
      );
    }
    if (key in limits) throw new InvalidArgumentError(`It limits ${name} twice.`);
    limits[key] = value;
  }
  return limits;
}
