import type { AddressInfo, Server } from "node:net";
import { InputError } from "../errors.ts";
import { LIMITS } from "./limits.ts";

/** A listening port. It stays open while the server drains, so that new clients get an error that says why. */
export interface Listener {
  /** Such as `http://127.0.0.1:23333`. */
  url: string;
  /** Call it after the service has drained. Stops listening, and resolves once the last responses have been sent. */
  close(): Promise<void>;
  /** Drops the connections that are left, which lets `close` resolve. */
  destroy(): void;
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
export function listen(server: Server, host: string, port: number, flag: string): Promise<AddressInfo> {
  return new Promise((resolve, reject) => {
    // The handler stays after start-up, so that a failed accept does not crash the process.
    server.on("error", (error) => reject(cannotListen(error, host, port, flag)));
    server.listen({ host, port, backlog: LIMITS.backlog }, () => resolve(server.address() as AddressInfo));
  });
}
