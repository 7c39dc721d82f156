import type { Protocol } from "./protocol.ts";

/** In the order that discovery tries them. Each is loaded when it is needed, since gRPC takes long to load. */
const PROTOCOLS = {
  "openai-chat": async () => (await import("./openai/protocol.ts")).OPENAI_CHAT,
  "openai-completions": async () => (await import("./openai/protocol.ts")).OPENAI_COMPLETIONS,
  triton: async () => (await import("./triton/protocol.ts")).TRITON,
  mii: async () => (await import("./mii/protocol.ts")).MII,
} satisfies Record<string, () => Promise<Protocol>>;

export const PROTOCOL_NAMES = Object.keys(PROTOCOLS);

export function protocolNamed(name: string): Promise<Protocol> {
  return PROTOCOLS[name as keyof typeof PROTOCOLS]();
}
