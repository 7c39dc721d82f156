import type { GgufFormat } from "./install.ts";

export interface Setting {
  format: GgufFormat;
  flashAttention: "on" | "off";
  /** One cache for all sequences, or one each. It matters only with several. */
  unified?: boolean;
  /** The server's parallel requests. */
  slots?: number;
}

export interface Trial {
  setting: Setting;
  tokensPerS: number;
}

export const SINGLE_SETTINGS: Setting[] = (["f16", "bf16"] as const).flatMap((format) =>
  (["on", "off"] as const).map((flashAttention) => ({ format, flashAttention })),
);

export const BATCH_SETTINGS: Setting[] = SINGLE_SETTINGS.flatMap((setting) =>
  [false, true].map((unified) => ({ ...setting, unified })),
);

export function describeSetting({ format, flashAttention, unified, slots }: Setting): string {
  const cache = unified === undefined ? [] : [unified ? "unified cache" : "a cache each"];
  return [format, `flash attention ${flashAttention}`, ...cache, ...(slots ? [`${slots} slots`] : [])].join(", ");
}

export function fastest(trials: Trial[]): Trial {
  return trials.reduce((best, trial) => (trial.tokensPerS > best.tokensPerS ? trial : best));
}
