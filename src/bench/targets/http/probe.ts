import { Agent, request } from "undici";
import { InputError } from "../../../errors.ts";
import { parsedJson } from "../../../json.ts";
import type { Endpoint, Probe } from "../protocol.ts";
import { describeNetworkError } from "./error-message.ts";
import { buildHeaders } from "./headers.ts";

const PROBE_MS = 15_000;
const MAX_BYTES = 16 << 20;

function advice(url: URL, words: string): string {
  if (/certificate/i.test(words)) return "Name its authority in NODE_EXTRA_CA_CERTS, or add --insecure.";
  if (/wrong version number|packet length/i.test(words)) return "It does not speak TLS: use http://.";
  if (/HTTP\/1.1 protocol|other side closed|ECONNRESET/.test(words)) {
    return `If it speaks TLS or gRPC, use https://${url.host} or grpc://${url.host}.`;
  }
  return "Check that the server is running, and that the URL has its host and port.";
}

/** Each call has a connection of its own, so that none is left open to hold one of the server's threads. */
export function createProbe({ headers, insecure }: Endpoint, timeoutMs = PROBE_MS): Probe {
  return async (address, body) => {
    const url = new URL(address);
    const dispatcher = new Agent({ connect: { rejectUnauthorized: !insecure }, maxResponseSize: MAX_BYTES });
    try {
      const response = await request(url, {
        dispatcher,
        method: body ? "POST" : "GET",
        headers: buildHeaders(headers, body !== undefined),
        body: body && JSON.stringify(body),
        signal: AbortSignal.timeout(timeoutMs),
      });
      const text = await response.body.text();
      return { status: response.statusCode, text, json: parsedJson(text), date: response.headers.date?.toString() };
    } catch (error) {
      const words = describeNetworkError(error);
      throw new InputError(`No answer from ${url.origin}: ${words}. ${advice(url, words)}`, { cause: error });
    } finally {
      await dispatcher.destroy();
    }
  };
}
