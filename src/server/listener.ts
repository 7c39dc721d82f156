import { type AddressInfo, Server, Socket } from "node:net";
import koffi from "koffi";
import { InputError } from "../errors.ts";
import { LIMITS } from "./limits.ts";

/** A listening port. It stays open while the server drains, so that new clients get an error that says why. */
export interface Listener {
  /** Such as `http://127.0.0.1:23333`. */
  url: string;
  /**
   * Call it after the service has drained. Stops listening, and resolves once the last responses have been sent. Once
   * `aborting` has fired, it does not wait for requests that may still be on their way.
   */
  close(aborting: AbortSignal): Promise<void>;
  /** Dropping those that are left lets `close` resolve. */
  connections: Pick<Acceptor, "destroyAll" | "destroyStalled">;
}

export function hostAndPort(host: string, port: number): string {
  return `${host.includes(":") ? `[${host}]` : host}:${port}`;
}

function cannotListen(error: NodeJS.ErrnoException, host: string, port: number, flag: string): InputError {
  const why =
    error.code === "EADDRINUSE"
      ? `the port is in use. Stop the program that has it, or choose another with ${flag}`
      : error.code === "EACCES"
        ? `permission denied. Choose a port above 1023 with ${flag}`
        : `${error.message}. Check that --host is an address of this machine`;
  return new InputError(`Cannot listen on ${hostAndPort(host, port)}: ${why}.`);
}

/** `flag` is the command-line flag that sets this port, for error messages. */
export function bind(server: Server, host: string, port: number, flag: string): Promise<AddressInfo> {
  return new Promise((resolve, reject) => {
    // The handler stays after start-up, so that a failed accept does not crash the process.
    server.on("error", (error) => reject(cannotListen(error, host, port, flag)));
    server.listen({ host, port, backlog: LIMITS.backlog }, () => resolve(server.address() as AddressInfo));
  });
}

/** Gives a function that accepts one connection of a non-blocking socket, and returns its descriptor or -1. */
function loadAccept(): (fd: number) => number {
  const libc = koffi.load(null);
  if (process.platform !== "linux") {
    const accept = libc.func("int accept(int, void *, void *)");
    return (fd) => accept(fd, null, null);
  }
  const accept4 = libc.func("int accept4(int, void *, void *, int)");
  const SOCK_CLOEXEC = 0o2000000;
  return (fd) => accept4(fd, null, null, SOCK_CLOEXEC);
}

const accept = loadAccept();

/**
 * Keeps a server's accept backlog empty, and tracks its connections.
 *
 * Since libuv 1.45, Node accepts one connection per turn of the event loop. Under load a turn takes tens of
 * milliseconds, so a burst of clients, and any health probe behind them, would wait for many seconds. Whenever Node
 * accepts one, this class accepts the rest.
 */
export class Acceptor {
  readonly sockets = new Set<Socket>();
  /** By `performance.now()`. */
  lastAcceptMs = Number.NEGATIVE_INFINITY;
  readonly #server: Server;
  #accepting = false;
  #bytesWritten = new Map<Socket, number>();

  constructor(server: Server) {
    this.#server = server;
    server.on("connection", (socket) => {
      this.sockets.add(socket.once("close", () => this.sockets.delete(socket)));
      this.lastAcceptMs = performance.now();
      this.#acceptBacklog();
    });
  }

  /** Closes the listening socket and no connection. The kernel would reset any in the backlog, so those are accepted. */
  stopListening(): void {
    this.#acceptBacklog();
    // An HTTP server's own close would also drop idle connections, on which a request may be about to arrive.
    Server.prototype.close.call(this.#server);
  }

  /** Resolves once the present connections have closed. */
  async allClosed(): Promise<void> {
    await Promise.all(Array.from(this.sockets, (socket) => new Promise((resolve) => socket.once("close", resolve))));
  }

  destroyAll(): void {
    for (const socket of this.sockets) socket.destroy();
  }

  /** Drops the connections to which nothing has been written since the last call, and returns their count. */
  destroyStalled(): number {
    const sockets = [...this.sockets];
    const stalled = sockets.filter((socket) => this.#bytesWritten.get(socket) === socket.bytesWritten);
    this.#bytesWritten = new Map(sockets.map((socket) => [socket, socket.bytesWritten]));
    for (const socket of stalled) socket.destroy();
    return stalled.length;
  }

  #acceptBacklog(): void {
    // Node has no public way to get a server's descriptor.
    const { _handle: handle, allowHalfOpen } = this.#server as { _handle?: { fd: number }; allowHalfOpen?: boolean };
    if (this.#accepting || !handle) return;
    this.#accepting = true;
    for (let count = 0; count < LIMITS.backlog; count++) {
      // An error other than an empty backlog, such as too many open files, is left to Node's next accept.
      const fd = accept(handle.fd);
      if (fd < 0) break;
      this.#server.emit("connection", new Socket({ fd, allowHalfOpen }).setNoDelay());
    }
    this.#accepting = false;
  }
}
