import { apiOf, PROTOCOL_OF } from "../apis.ts";
import type { Protocol } from "./protocol.ts";

export const PROTOCOL_NAMES = [...Object.values(PROTOCOL_OF), "triton", "mii"];

/** Each is loaded when it is needed, since gRPC takes long to load. */
export async function protocolNamed(name: string): Promise<Protocol> {
  const api = apiOf(name);
  if (api) return (await import("./apis/protocol.ts")).apiProtocol(api);
  return name === "triton" ? (await import("./triton/protocol.ts")).TRITON : (await import("./mii/protocol.ts")).MII;
}
