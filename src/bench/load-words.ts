import type { LoadPattern, Rate } from "./record.ts";
import { counted, grouped } from "./words.ts";

/** What a rate or `-n` counts. Under `--turns`, each arrival starts a conversation of several requests. */
export function arrivalNoun(multiTurn: unknown): string {
  return multiTurn ? "conversation" : "request";
}

export function describeRate({ perS, rampToPerS, burstiness }: Rate, multiTurn = false): string {
  const gaps = burstiness === null ? "constant" : burstiness === 1 ? "Poisson" : `gamma ${burstiness}`;
  return `${perS}${rampToPerS === undefined ? "" : ` to ${rampToPerS}`} ${arrivalNoun(multiTurn)}s/s (${gaps})`;
}

export function describeLoadPattern(load: LoadPattern, multiTurn = false): string {
  if (load.kind === "trace") return "a trace's times";
  if (load.kind === "concurrency")
    return load.staggerMs > 0 ? `a stagger of ${load.staggerMs / 1000} s` : "a closed loop";
  return describeRate(load, multiTurn);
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
