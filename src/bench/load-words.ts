import type { LoadPattern, Rate } from "./record.ts";
import { counted, grouped } from "./words.ts";

export function describeRate({ perS, rampToPerS, burstiness }: Rate): string {
  const gaps = burstiness === null ? "constant" : burstiness === 1 ? "Poisson" : `gamma ${burstiness}`;
  return `${perS}${rampToPerS === undefined ? "" : ` to ${rampToPerS}`} requests/s (${gaps})`;
}

export function describeLoadPattern(load: LoadPattern): string {
  if (load.kind === "trace") return "a trace's times";
  if (load.kind === "concurrency")
    return load.staggerMs > 0 ? `a stagger of ${load.staggerMs / 1000} s` : "a closed loop";
  return describeRate(load);
}

/** A client with no request to send is never in flight. */
export function describeConcurrency(clients: number, requests: number): string {
  const reached = `concurrency ${grouped(Math.min(clients, requests))}`;
  return requests < clients ? `${reached} (${grouped(clients)} allowed)` : reached;
}

/** `--max-tokens` replaces the lengths that a dataset's name implies. */
export function describeAnswers(maxTokens: number | null | undefined): string | undefined {
  return maxTokens ? `answers of ${counted(maxTokens, "token")}` : undefined;
}
