import { HTTP_STATUS, type Refusal, type RefusalKind } from "../refusal.ts";

const TYPES: Record<RefusalKind, string> = {
  invalid: "invalid_request_error",
  unauthorized: "authentication_error",
  "not-found": "not_found_error",
  "too-large": "invalid_request_error",
  overloaded: "rate_limit_error",
  cancelled: "invalid_request_error",
  failed: "server_error",
  unavailable: "server_error",
};

export function errorBody({ kind, message, field }: Refusal) {
  return { error: { message, type: TYPES[kind], param: field ?? null, code: HTTP_STATUS[kind] } };
}
