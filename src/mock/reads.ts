// Node allocates 64 kB for each read of a socket. With image uploads, the page faults and the garbage of that would
// keep the mock from reading as fast as a client sends.
import { Socket } from "node:net";

const BLOCK_BYTES = 256 << 10;
/** A shorter read is not worth a block. */
const LEAST_POOLED_BYTES = 16 << 10;
const MOST_FREE_BLOCKS = 512;

const readBuffer = Buffer.allocUnsafeSlow(BLOCK_BYTES);
const freeBlocks: ArrayBufferLike[] = [];

function copyRead(length: number): Buffer {
  const bytes =
    length < LEAST_POOLED_BYTES
      ? Buffer.allocUnsafe(length)
      : Buffer.from(freeBlocks.pop() ?? Buffer.allocUnsafeSlow(BLOCK_BYTES).buffer, 0, length);
  readBuffer.copy(bytes, 0, 0, length);
  return bytes;
}

/** Takes back the memory of reads that nothing refers to any more. */
export function recycle(reads: Buffer[]): void {
  for (const { buffer } of reads)
    if (buffer.byteLength === BLOCK_BYTES && freeBlocks.length < MOST_FREE_BLOCKS) freeBlocks.push(buffer);
}

/**
 * Gives a socket whose `data` can be recycled, in the place of one that was accepted paused. Node has no `onread`
 * option for a server's sockets, so the handle moves to a socket that has it.
 */
export function withPooledReads(accepted: Socket): Socket {
  const { _handle: handle } = accepted as Socket & { _handle: unknown };
  Object.assign(accepted, { _handle: null }).destroy();
  const callback = (length: number) => socket.emit("data", copyRead(length));
  const options = { handle, allowHalfOpen: false, onread: { buffer: readBuffer, callback } };
  const socket: Socket = new Socket(options);
  return socket;
}
