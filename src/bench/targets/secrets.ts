import { printable } from "../words.ts";
import type { Endpoint, Generation } from "./protocol.ts";

const HIDDEN = "[hidden]";
const SECRET_NAME = /(key|token|secret|password|signature|credentials?)$|^(auth|authorization|cookie)$/i;
/** Hiding a shorter value, such as "1" or "no", would garble messages and protect nothing. */
const SHORTEST_SECRET = 4;
const LONGEST_MESSAGE = 500;

/** Without credentials or a query, either of which may hold a key. */
export function publicUrl(url: string): string {
  const { protocol, host, pathname } = new URL(url);
  return `${protocol}//${host}${pathname}`;
}

/** A copy of `body` without the values of fields that are named like secrets, which go to `found`. */
export function publicBody(body: object, found: string[] = []): object {
  const hide = (name: string, value: unknown) => {
    if (typeof value !== "string" || !SECRET_NAME.test(name)) return value;
    found.push(value);
    return HIDDEN;
  };
  return JSON.parse(JSON.stringify(body, hide));
}

/**
 * Returns a function that makes a server's message safe to print and save: short, on one line, and without any echoed
 * secret.
 */
export function redactor({ endpoint, generation }: { endpoint: Endpoint; generation: Generation }) {
  const values = Object.values(endpoint.headers);
  // "Bearer KEY" may come back as the key alone.
  const secrets = [...values, ...values.map((value) => value.replace(/^\S+ +/, ""))];
  secrets.push(...new URL(endpoint.url).searchParams.values());
  publicBody(generation.extraBody, secrets);
  const forms = secrets
    .filter((secret) => secret.length >= SHORTEST_SECRET)
    .flatMap((secret) => [secret, encodeURIComponent(secret), JSON.stringify(secret).slice(1, -1)])
    .sort((a, b) => b.length - a.length);
  return (words: string) =>
    printable(
      forms.reduce((text, secret) => text.replaceAll(secret, HIDDEN), words),
      LONGEST_MESSAGE,
    );
}
