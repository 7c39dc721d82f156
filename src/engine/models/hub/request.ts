// Requests to the hub, with `huggingface_hub`'s proxies and retry policy. undici's `RetryAgent` is not used: it does not
// read the hub's RateLimit header, and it gives up on a long download after five drops, however far each attempt got.
import { setTimeout as sleep } from "node:timers/promises";
import { Agent, EnvHttpProxyAgent, fetch as undiciFetch } from "undici";
import { InputError, messageOf } from "../../../errors.ts";
import { findProxy } from "../../../proxy.ts";
import { notify } from "../../options.ts";
import type { HubOptions } from "../source.ts";
import { hubEndpoint, isTokenDisabled, readAccessToken, readTimeoutSeconds } from "./settings.ts";

const BACKOFF_SECONDS = [1, 2, 4, 8, 8];
/** Twice the hub's rate limit window. A longer wait would look like a hang. */
const MAX_WAIT_SECONDS = 600;
const TRANSIENT_STATUSES = new Set([408, 429, 500, 502, 503, 504]);
const DROPPED = /^(ECONNRESET|EPIPE|UND_ERR_(SOCKET|PRX_CONN|RES_CONTENT_LENGTH_MISMATCH|(HEADERS|BODY)_TIMEOUT))$/;
const UNREACHABLE = /^(ECONNREFUSED|ENOTFOUND|EAI_AGAIN|E(NET|HOST)(DOWN|UNREACH)|ETIMEDOUT|UND_ERR_CONNECT_TIMEOUT)$/;

/** A repository, and how the caller wants to use it. */
export interface Repo extends HubOptions {
  id: string;
  type: "model" | "dataset";
}

export const repoUrl = ({ id, type }: Repo) => `${hubEndpoint()}/${type === "dataset" ? "datasets/" : ""}${id}`;

/** A response that stalled or ended early. */
export class InterruptedError extends Error {}

class StatusError extends Error {
  readonly response: Response;

  constructor(response: Response) {
    super(`HTTP ${response.status}`);
    this.response = response;
  }
}

const adviseLogin = () =>
  isTokenDisabled() ? "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" : 'set HF_TOKEN or run "hf auth login"';

export const explainGate = (repo: Repo) =>
  `${repo.id} is gated. Accept its terms at ${repoUrl(repo)}, then ${adviseLogin()}.`;

/** How long the hub asks a client to wait, if it does. */
function readWaitSeconds({ status, headers }: Response): number | undefined {
  const reset = status === 429 ? /;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d+)/.exec(headers.get("ratelimit") ?? "") : null;
  const seconds = reset?.[1] ?? headers.get("retry-after") ?? "";
  // The hub rounds down.
  return /^\d+$/.test(seconds) ? Number(seconds) + 1 : undefined;
}

function explainStatus(repo: Repo, response: Response): string {
  const { id, type, revision } = repo;
  const { status, headers } = response;
  const code = headers.get("x-error-code");
  const hub = hubEndpoint();
  if (code === "GatedRepo") return explainGate(repo);
  if (code === "RevisionNotFound") {
    const fix = type === "model" ? "Give --revision" : "After the @, give";
    return `${id} has no revision "${revision ?? "main"}". ${fix} one of its branches, tags or commits.`;
  }
  // The hub lists a gated model's files for anyone, and refuses only their contents. A mirror may drop the error code.
  const isDenied = status === 401 || status === 403;
  if (isDenied && response.url.startsWith(`${repoUrl(repo)}/resolve/`)) return explainGate(repo);
  if ((isDenied || status === 404) && response.url.startsWith(`${hub}/api/`)) {
    return (
      `${id} is ${type === "model" ? "neither a folder here nor" : "not"} a ${type} that ${hub} serves (HTTP ${status}). ` +
      `Check the spelling${revision ? ` and the revision "${revision}"` : ""}; for a private ${type}, ${adviseLogin()}.`
    );
  }
  const wait = readWaitSeconds(response);
  const advice = `Try again ${wait ? `in ${wait} s` : "later"}${status === 429 ? `, or ${adviseLogin()} for a higher rate limit` : ""}.`;
  return `${new URL(response.url).origin} answered HTTP ${status} for ${id}. ${advice}`;
}

/** `fetch` wraps a network error in one or two others. */
function findCause(error: unknown): unknown {
  return error instanceof Error && error.cause instanceof Error ? findCause(error.cause) : error;
}

const readCode = (error: unknown) => String((error as NodeJS.ErrnoException | undefined)?.code);

/** The error for a host that has several addresses has no message. */
const describeCause = (cause: unknown) => messageOf(cause) || readCode(cause);

function explainFailure(repo: Repo, cause: unknown): string {
  if (cause instanceof StatusError) return explainStatus(repo, cause.response);
  const hub = URL.parse(hubEndpoint());
  const proxy = hub && findProxy(hub);
  const route = proxy ? ` (the proxy is ${proxy.url.host}, unless NO_PROXY exempts the hub)` : "";
  const advice = isTransient(cause, true) ? "Run again to resume" : "Check HF_ENDPOINT, and any proxy and its login";
  return (
    `Cannot fetch ${repo.id} from ${hubEndpoint()}: ${describeCause(cause)}${route}. ` +
    `${advice}, or set HF_HUB_OFFLINE=1 to use only what is cached.`
  );
}

/** Makes requests with `hubFetch`, which rejects on an error status. It calls `resetTimeout` whenever data arrives. */
type Exchange<T> = (hubFetch: typeof fetch, resetTimeout: () => void) => Promise<T>;

async function attempt<T>({ signal }: Repo, exchange: Exchange<T>): Promise<T> {
  const token = readAccessToken();
  const seconds = readTimeoutSeconds();
  const idle = new AbortController();
  const timer = setTimeout(() => idle.abort(new InterruptedError(`no data for ${seconds} s`)), seconds * 1000);
  // The proxy is chosen for each origin, since a download is redirected to a storage server.
  const dispatcher = new Agent({
    factory(origin) {
      const proxy = findProxy(new URL(origin))?.url.href ?? "";
      return new EnvHttpProxyAgent({ httpProxy: proxy, httpsProxy: proxy, noProxy: "", proxyTunnel: false });
    },
  });
  const hubFetch: typeof fetch = async (url, init) => {
    const headers = new Headers(init?.headers);
    if (token) headers.set("authorization", `Bearer ${token}`);
    const signals = AbortSignal.any(signal ? [idle.signal, signal] : [idle.signal]);
    const response = (await undiciFetch(String(url), {
      headers: [...headers],
      dispatcher,
      signal: signals,
    })) as Response;
    if (!response.ok) throw new StatusError(response);
    return response;
  };
  try {
    return await exchange(hubFetch, () => timer.refresh());
  } finally {
    clearTimeout(timer);
    idle.abort();
    await dispatcher.destroy();
  }
}

function isTransient(cause: unknown, isDownload: boolean): boolean {
  if (cause instanceof StatusError) return TRANSIENT_STATUSES.has(cause.response.status);
  if (cause instanceof InterruptedError || DROPPED.test(readCode(cause))) return true;
  // A download follows a listing, so the network was there. A machine with no network should hear so at once.
  return isDownload && UNREACHABLE.test(readCode(cause));
}

/**
 * Runs `exchange`, and again after a transient failure. Any other failure becomes an `InputError` that says what to do.
 * A download gives `countBytes`, and its retries are counted afresh whenever it has got further.
 */
export async function withHub<T>(repo: Repo, exchange: Exchange<T>, countBytes?: () => number): Promise<T> {
  let furthest = countBytes?.() ?? 0;
  for (let retries = 0; ; retries++) {
    try {
      return await attempt(repo, exchange);
    } catch (error) {
      repo.signal?.throwIfAborted();
      const cause = findCause(error);
      if (cause instanceof InputError) throw cause;
      const count = countBytes?.() ?? 0;
      if (count > furthest) [furthest, retries] = [count, 0];
      const backoff = BACKOFF_SECONDS[retries];
      const seconds = backoff && ((cause instanceof StatusError && readWaitSeconds(cause.response)) || backoff);
      if (!seconds || seconds > MAX_WAIT_SECONDS || !isTransient(cause, countBytes !== undefined)) {
        throw new InputError(explainFailure(repo, cause));
      }
      notify(repo, `Fetching ${repo.id} failed (${describeCause(cause)}). Retrying in ${seconds} s.`);
      await sleep(seconds * 1000, undefined, { signal: repo.signal });
    }
  }
}
