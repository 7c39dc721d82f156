import { Socket } from "node:net";
import { MAX_READ_BYTES } from "./body.ts";

const readBuffer = Buffer.allocUnsafeSlow(MAX_READ_BYTES);

/**
 * Replaces a socket that was accepted paused with one whose `data` is valid only during the event. Node would allocate
 * 64 kB for each read, which is slower than a client uploads images: with 100 uploads of 1 MB at once, plain sockets
 * about doubled the p99 of TTFT. A server's sockets have no `onread` option, so the private handle moves to a socket
 * that has it.
 */
export function withSharedReadBuffer(accepted: Socket): Socket {
  const { _handle: handle } = accepted as Socket & { _handle: unknown };
  Object.assign(accepted, { _handle: null }).destroy();
  const callback = (length: number) => socket.emit("data", readBuffer.subarray(0, length));
  const options = { handle, allowHalfOpen: false, onread: { buffer: readBuffer, callback } };
  const socket: Socket = new Socket(options);
  return socket;
}
