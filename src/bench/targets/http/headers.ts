import { VERSION } from "../../../version.ts";

/** The user's headers win over ours. Common firewalls refuse a request that has no User-Agent. */
export function buildHeaders(given: Record<string, string>, hasBody: boolean): Record<string, string> {
  return { "user-agent": `llmbench/${VERSION}`, ...(hasBody && { "content-type": "application/json" }), ...given };
}
