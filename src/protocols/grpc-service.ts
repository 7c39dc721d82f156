import { loadSync, type MethodDefinition } from "@grpc/proto-loader";
import { packagePath } from "../paths.ts";

/** Each call's request and response, by the call's name. */
type Calls = Record<string, [request: object, response: object]>;

type Service<Of extends Calls> = {
  [Name in keyof Of]: MethodDefinition<Partial<Of[Name][0]>, Partial<Of[Name][1]>, Of[Name][0], Of[Name][1]>;
};

/**
 * Loads a gRPC service. Decoded messages have every field except unset `oneof` members, and 64-bit integers become
 * numbers.
 */
export function loadService<Of extends Calls>(protoFile: string, name: string): Service<Of> {
  const options = { keepCase: true, longs: Number, enums: String, defaults: true };
  return loadSync(packagePath("src/protocols", protoFile), options)[name] as unknown as Service<Of>;
}
