import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { InputError } from "../../../errors.ts";

const DEFAULT_TIMEOUT_S = 30;
/** Node's fetch has an idle timeout of its own at this value. */
const MAX_TIMEOUT_S = 300;

const expandHome = (path: string) => resolve(path.replace(/^~(?=\/|$)/, homedir()));

function hubHome(): string {
  return process.env.HF_HOME || join(process.env.XDG_CACHE_HOME || "~/.cache", "huggingface");
}

export function cacheFolder(): string {
  return expandHome(process.env.HF_HUB_CACHE || join(hubHome(), "hub"));
}

export function isOffline(): boolean {
  return /^(1|on|yes|true)$/i.test(process.env.HF_HUB_OFFLINE ?? "");
}

export function hubEndpoint(): string {
  return (process.env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, "");
}

export function readAccessToken(): string | undefined {
  const saved = expandHome(process.env.HF_TOKEN_PATH || join(hubHome(), "token"));
  const token = (process.env.HF_TOKEN || (existsSync(saved) ? readFileSync(saved, "utf8") : "")).trim();
  // fetch would quote a malformed header, token and all, in its error.
  if (/[^!-~]/.test(token)) throw new InputError(`The token in HF_TOKEN or ${saved} is malformed. Set it again.`);
  return token || undefined;
}

/** The idle timeout for requests to the hub. */
export function readTimeoutSeconds(): number {
  const seconds = Number(process.env.HF_HUB_DOWNLOAD_TIMEOUT || DEFAULT_TIMEOUT_S);
  if (!(seconds > 0)) throw new InputError("HF_HUB_DOWNLOAD_TIMEOUT must be a positive number of seconds.");
  return Math.min(seconds, MAX_TIMEOUT_S);
}
