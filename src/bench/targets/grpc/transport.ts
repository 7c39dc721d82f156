import { type Client, type ClientReadableStream, connectivityState, type ServiceError, status } from "@grpc/grpc-js";
import { messageOf } from "../../../errors.ts";
import type { FailureCause } from "../../record.ts";
import type { BenchRequest } from "../../workload/types.ts";
import type { Endpoint, ResponseListener, Transport } from "../protocol.ts";
import { CONNECT_TIMEOUT_MS, callMetadata, type Method, openClient } from "./channel.ts";

/** What a protocol supplies for one request. On the wire, every kind of call is one message out and any number back. */
export interface GrpcCodec<Request, Response> {
  request: Request;
  /** True for the protocol's last message. A throw fails the request as `malformed`. */
  read(response: Response): boolean;
  /** The call ended with a good status, and no last message. */
  closed?(): void;
}

/** How long a call may take to close after its last message. Resetting every one would look like an attack. */
const CLOSING_MS = 1000;

const same = (bytes: Buffer) => bytes;

/** Each request in flight has a connection to itself, so that no limit on a connection's streams queues it unseen. */
export function grpcTransport<Request, Response>(
  endpoint: Endpoint,
  method: Method<Request, Response>,
  begin: (request: BenchRequest, listener: ResponseListener) => GrpcCodec<Request, Response>,
): Transport {
  const metadata = callMetadata(endpoint);
  const clients = new Set<Client>();
  const idle: Client[] = [];

  function giveBack(client: Client): void {
    // A client whose connection has failed would refuse calls until its back-off ends, so only ready ones are reused.
    if (endpoint.keepAlive && stateOf(client) === connectivityState.READY) {
      idle.push(client);
      return;
    }
    clients.delete(client);
    client.close();
  }

  return {
    async prepare(request, listener) {
      const codec = begin(request, listener);
      const bytes = method.requestSerialize(codec.request);
      const client = idle.pop() ?? openClient(endpoint);
      clients.add(client);
      if (endpoint.keepAlive) await connect(client);
      let call: ClientReadableStream<Buffer> | undefined;
      let stage: "open" | "answered" | "closed" = "open";
      let closing: NodeJS.Timeout | undefined;

      function hear(message: Buffer): void {
        if (stage !== "open") return;
        try {
          if (!codec.read(method.responseDeserialize(message))) return;
          stage = "answered";
          listener.end();
        } catch (error) {
          listener.fail("malformed", messageOf(error));
        }
      }

      function close(error: ServiceError | undefined): void {
        stage = "closed";
        clearTimeout(closing);
        if (!error) codec.closed?.();
        const cause = error && classifyError(error);
        if (cause && cause !== "connection") listener.fail(cause, error.details);
        else listener.end(error?.details);
      }

      return {
        send() {
          let failure: ServiceError | undefined;
          call = client.makeServerStreamRequest(method.path, same, same, bytes, metadata);
          call.on("data", hear);
          // An error can overtake messages that came before it, but the end cannot.
          call.on("error", (error: ServiceError) => {
            failure = error;
          });
          call.on("end", () => close(failure));
        },
        release() {
          if (stage === "answered") closing = setTimeout(() => call?.cancel(), CLOSING_MS);
          else if (stage === "open") call?.cancel();
          giveBack(client);
        },
      };
    },
    async close() {
      for (const client of clients) client.close();
    },
  };
}

const stateOf = (client: Client, tryToConnect = false) => client.getChannel().getConnectivityState(tryToConnect);

/** Waits for the connection. A failure is left for the call to report, since only a call learns its cause. */
async function connect(client: Client): Promise<void> {
  const deadline = Date.now() + CONNECT_TIMEOUT_MS;
  for (;;) {
    const state = stateOf(client, true);
    if (state !== connectivityState.IDLE && state !== connectivityState.CONNECTING) return;
    const late = await new Promise((resolve) => client.getChannel().watchConnectivityState(state, deadline, resolve));
    if (late) return;
  }
}

/** grpc-js reports its own connection errors as statuses too. Only the message tells them from the server's. */
function classifyError({ code, details }: ServiceError): FailureCause {
  if (code === status.UNAVAILABLE) {
    if (/\bE[MN]FILE\b/.test(details)) return "fd-limit";
    if (/^(No connection established|Name resolution failed)/.test(details)) return "connect";
    if (/^Connection dropped|\bECONNRESET\b/.test(details)) return "connection";
  }
  return `grpc-${status[code]}`;
}
