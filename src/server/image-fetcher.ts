// Fetches the images that requests name by URL, from the hosts that the operator has listed and from no others.
import { Agent, type Dispatcher, request } from "undici";
import { InputError, messageOf } from "../errors.ts";
import { portOf } from "../proxy.ts";
import { VERSION } from "../version.ts";
import { ApiError } from "./api-error.ts";
import { LIMITS } from "./limits.ts";

export interface MediaOptions {
  /** Each is a host, or a host and a port. Default: none. */
  allowedMediaDomains?: readonly string[] | undefined;
  /** For all of one image's redirects and bytes. */
  mediaTimeoutMs?: number | undefined;
}

/** One request's downloads. They count against the server's budget until `release`. */
export interface Downloads {
  /** The message of an `InputError` is put after the image's name. */
  fetchImage(url: string): Promise<Uint8Array>;
  release(): void;
}

const REDIRECTS = [301, 302, 303, 307, 308];
const mebibytes = (bytes: number) => `${Math.round(bytes / 2 ** 20)} MiB`;

const parseWebUrl = (text: string, base?: URL) => {
  const url = URL.parse(text, base?.href);
  return url?.protocol === "http:" || url?.protocol === "https:" ? url : undefined;
};

export class ImageFetcher {
  readonly #allowed: ReadonlySet<string>;
  readonly #timeoutMs: number;
  readonly #budgetBytes: number;
  readonly #agent = new Agent();
  #heldBytes = 0;

  constructor({ allowedMediaDomains, mediaTimeoutMs = LIMITS.mediaTimeoutMs }: MediaOptions, budgetBytes: number) {
    this.#allowed = new Set(allowedMediaDomains);
    this.#timeoutMs = mediaTimeoutMs;
    this.#budgetBytes = budgetBytes;
  }

  open(signal: AbortSignal): Downloads {
    let held = 0;
    const hold = (bytes: number) => {
      if (held + bytes > LIMITS.mediaBytes) {
        throw new InputError(`takes the request's downloads above the limit of ${mebibytes(LIMITS.mediaBytes)}`);
      }
      if (this.#heldBytes + bytes > this.#budgetBytes) {
        const budget = mebibytes(this.#budgetBytes);
        throw new ApiError("overloaded", `Open requests fill the ${budget} that downloads may take. Try again later.`);
      }
      held += bytes;
      this.#heldBytes += bytes;
    };
    return {
      fetchImage: (url) => this.#download(url, signal, hold),
      release: () => {
        this.#heldBytes -= held;
        held = 0;
      },
    };
  }

  async #download(text: string, cancelled: AbortSignal, hold: (bytes: number) => void): Promise<Uint8Array> {
    const url = text.length <= LIMITS.mediaUrl ? parseWebUrl(text) : undefined;
    if (!url) throw new InputError("must be a data URL or an http(s) URL. The server reads no local files");
    const timeout = new AbortController();
    const timer = setTimeout(() => timeout.abort(), this.#timeoutMs);
    try {
      const chunks: Buffer[] = [];
      for await (const chunk of await this.#follow(url, AbortSignal.any([cancelled, timeout.signal]))) {
        hold(chunk.length);
        chunks.push(chunk);
      }
      return Buffer.concat(chunks);
    } catch (error) {
      if (error instanceof InputError || error instanceof ApiError || cancelled.aborted) throw error;
      const cause = timeout.signal.aborted ? `it took over ${this.#timeoutMs / 1000} s` : messageOf(error).trim();
      throw new InputError(`could not be fetched: ${cause || (error as NodeJS.ErrnoException).code}`);
    } finally {
      clearTimeout(timer);
    }
  }

  /** Checks each host before it connects to it. */
  async #follow(first: URL, signal: AbortSignal): Promise<Dispatcher.ResponseData["body"]> {
    for (let url = first, hops = 0; hops <= LIMITS.mediaRedirects; hops++) {
      if (!this.#allowed.has(url.hostname) && !this.#allowed.has(`${url.hostname}:${portOf(url)}`)) {
        throw new InputError(
          `${hops > 0 ? "redirects to" : "is on"} ${url.host}, which the server's --allowed-media-domains does not list. ` +
            "Send the image as a data URL",
        );
      }
      const { statusCode, headers, body } = await request(url, {
        dispatcher: this.#agent,
        headers: { "user-agent": `llmbench/${VERSION}`, accept: "image/jpeg, image/png, image/webp, image/gif" },
        signal,
      });
      if (statusCode === 200) return body;
      await body.dump();
      if (!REDIRECTS.includes(statusCode)) throw new Error(`${url.host} answered ${statusCode}`);
      const next = typeof headers.location === "string" ? parseWebUrl(headers.location, url) : undefined;
      if (!next) throw new Error(`${url.host} redirected to something other than an http(s) URL`);
      url = next;
    }
    throw new Error(`it has more than ${LIMITS.mediaRedirects} redirects`);
  }
}
