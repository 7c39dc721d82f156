import { Client } from "undici";
import type { ProxyServer } from "../../../proxy.ts";
import type { HttpCodec, ResponseListener } from "../protocol.ts";
import { describeNetworkError } from "./error-message.ts";
import { addressRequest, chooseProxy } from "./proxy.ts";
import { ResponseReader } from "./response.ts";
import { ConnectError, type SocketContext, StampedSocket } from "./stamped-socket.ts";

export interface Post {
  /** With its query, where it is not the server's own. */
  path?: string;
  headers: Record<string, string>;
  /** Pieces are sent one after another, which spares a copy of a large body. */
  body: Buffer | Buffer[];
  keepAlive: boolean;
}

function isOutOfFiles({ cause }: ConnectError): boolean {
  return /EMFILE|ENFILE/.test(describeNetworkError(cause));
}

/** undici asks for each piece once it has written the last. */
function* yieldThen(pieces: Buffer[], onWritten: () => void): Generator<Buffer> {
  yield* pieces;
  onWritten();
}

/** One connection, which carries one request at a time. */
export class Connection {
  /** Whether a response is still to end. */
  busy = false;
  /** Called once, when the response ends. */
  onIdle: (() => void) | undefined;
  readonly #url: URL;
  readonly #proxy: ProxyServer | undefined;
  readonly #client: Client;
  #socket: StampedSocket | undefined;

  constructor(context: SocketContext) {
    this.#url = context.url;
    this.#proxy = chooseProxy(context.url);
    this.#client = new Client(context.url.origin, {
      headersTimeout: 0,
      bodyTimeout: 0,
      connect: (_, connected) => {
        this.#socket = new StampedSocket(context, this.#proxy);
        // It is typed as a net.Socket, but undici uses it only as a stream.
        queueMicrotask(() => connected(null, this.#socket as never));
      },
    });
  }

  /** Has undici write the request, and gives the socket that now holds it. */
  stage(
    { path, headers, body, keepAlive }: Post,
    codec: HttpCodec,
    listener: ResponseListener,
  ): Promise<StampedSocket> {
    const { pathname, search } = this.#url;
    const inPieces = Array.isArray(body);
    const sized = inPieces
      ? { ...headers, "content-length": `${body.reduce((sum, { length }) => sum + length, 0)}` }
      : headers;
    const addressed = addressRequest(this.#proxy, this.#url, path ?? pathname + search, sized);
    let reader: ResponseReader | undefined;
    this.busy = true;
    return new Promise((resolve, reject) => {
      const staged = () => resolve(this.#socket as StampedSocket);
      this.#client.dispatch(
        // undici takes any iterable, though its types name only streams.
        { method: "POST", ...addressed, body: inPieces ? (yieldThen(body, staged) as never) : body, reset: !keepAlive },
        {
          onRequestStart: () => inPieces || staged(),
          onResponseStart: (_, status, received) => {
            reader = new ResponseReader(codec, listener, status, received);
          },
          onResponseData: (_, bytes) => reader?.data(bytes),
          onResponseEnd: () => {
            this.#ended();
            reader?.end();
          },
          onResponseError: (_, error) => {
            this.#ended();
            reject(error);
            const words = describeNetworkError(error);
            if (error instanceof ConnectError) listener.fail(isOutOfFiles(error) ? "fd-limit" : "connect", words);
            else if (reader) reader.end(words);
            else listener.fail("connection", words);
          },
        },
      );
    });
  }

  close(): Promise<void> {
    return this.#client.destroy();
  }

  #ended(): void {
    this.busy = false;
    this.#socket?.idle();
    this.onIdle?.();
    this.onIdle = undefined;
  }
}
