// From what one replica can serve to the replicas needed and the cost of a million tokens.
import type { Metrics } from "../report/metrics.ts";
import { counted, formatAmount } from "../words.ts";

export interface Pricing {
  /** The traffic that all the replicas serve together, in the unit of `Replica.rate`. */
  targetRate?: number | undefined;
  /** Of one replica with all its GPUs, in any currency. */
  pricePerHour?: number | undefined;
}

/** One replica at the most load that it may take. */
export interface Replica {
  /** Requests a second, or sessions a second where the load is a rate of sessions. */
  rate: number;
  /** Null where the tokens could not be counted. */
  outputTokensPerS: number | null;
  totalTokensPerS: number | null;
}

export interface Deployment {
  targetRate: number | null;
  /** 1 without a target rate. */
  replicas: number;
  /** What each replica gets when the target rate is spread evenly. */
  ratePerReplica: number;
  pricePerHour: number | null;
  /** Of all the replicas. */
  costPerHour: number | null;
  /** The whole cost over the output tokens alone. Null for embeddings, which have none. */
  costPerMillionOutputTokens: number | null;
  /** The whole cost over the input and output tokens together. */
  costPerMillionTotalTokens: number | null;
}

/** A run's throughput. With `rate`, it is scaled to that many arrivals a second, of which the run had `arrivals`. */
export function measureReplica(run: Metrics, offered?: { rate: number; arrivals: number }): Replica {
  // A run's own rate is below the offered one, because its duration includes the wait for the last answers.
  const scale = offered ? (offered.rate * run.durationS) / offered.arrivals : 1;
  return {
    rate: offered?.rate ?? run.rps ?? 0,
    outputTokensPerS: run.outputTokensPerS && scale * run.outputTokensPerS,
    totalTokensPerS: run.totalTokensPerS && scale * run.totalTokensPerS,
  };
}

export function costPerMillion(pricePerHour: number | undefined, tokensPerS: number | null): number | null {
  return pricePerHour !== undefined && tokensPerS ? (1e6 * pricePerHour) / (3600 * tokensPerS) : null;
}

/** Replicas come whole, so each gets less than it could take, and its idle time is paid for too. */
export function planDeployment(replica: Replica, { targetRate, pricePerHour }: Pricing): Deployment {
  // In floating point, 2.1 / 0.7 is a little over 3.
  const replicas = targetRate === undefined ? 1 : Math.ceil(Number((targetRate / replica.rate).toPrecision(12)));
  const ratePerReplica = (targetRate ?? replica.rate) / replicas;
  const cost = (tokensPerS: number | null) =>
    costPerMillion(pricePerHour, tokensPerS && (tokensPerS * ratePerReplica) / replica.rate);
  return {
    targetRate: targetRate ?? null,
    replicas,
    ratePerReplica,
    pricePerHour: pricePerHour ?? null,
    costPerHour: pricePerHour === undefined ? null : replicas * pricePerHour,
    costPerMillionOutputTokens: cost(replica.outputTokensPerS),
    costPerMillionTotalTokens: cost(replica.totalTokensPerS),
  };
}

/** An amount of money, with no currency: cents, or three digits where that is finer. */
export function formatPrice(amount: number): string {
  const digits =
    amount >= 0.9995
      ? { minimumFractionDigits: 2, maximumFractionDigits: 2 }
      : { minimumSignificantDigits: 2, maximumSignificantDigits: 3 };
  return amount.toLocaleString("en-US", digits);
}

/** `unit` names the rate, as "requests/s" does. */
export function describeDeployment(deployment: Deployment, unit: string): string[] {
  const { targetRate, replicas, ratePerReplica, pricePerHour, costPerHour } = deployment;
  const { costPerMillionOutputTokens: output, costPerMillionTotalTokens: total } = deployment;
  const sentences: string[] = [];
  if (targetRate !== null) {
    const each = replicas > 1 ? `, at ${formatAmount(ratePerReplica, unit)} each` : "";
    sentences.push(`Serving ${formatAmount(targetRate, unit)} takes ${counted(replicas, "replica")}${each}.`);
  }
  if (pricePerHour === null || costPerHour === null) return sentences;
  const costs = [
    output !== null && `${formatPrice(output)} per million output tokens`,
    total !== null &&
      `${formatPrice(total)} per million ${output === null ? "input" : "total (input + output)"} tokens`,
  ].filter((cost) => cost !== false);
  const hourly = replicas > 1 ? [`${formatPrice(costPerHour)} an hour`] : [];
  const price = `At ${formatPrice(pricePerHour)} an hour for each replica`;
  if (costs.length === 0) return [...sentences, `${price}, the cost of a token is unknown: tokens were not counted.`];
  return [...sentences, `${price}, that load costs ${[...hourly, costs.join(", or ")].join(": ")}.`];
}
