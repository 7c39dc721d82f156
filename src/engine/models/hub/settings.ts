import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { InputError, messageOf } from "../../../errors.ts";

const DEFAULT_TIMEOUT_S = 30;
/** Node's fetch has an idle timeout of its own at this value. */
const MAX_TIMEOUT_S = 300;

/** A commit's or a blob's. */
export const HASH = /^([0-9a-f]{40}|[0-9a-f]{64})$/;

const isTrue = (value = "") => /^(1|on|yes|true)$/i.test(value);
const expandHome = (path: string) => resolve(path.replace(/^~(?=\/|$)/, homedir()));

function hubHome(): string {
  return process.env.HF_HOME || join(process.env.XDG_CACHE_HOME || "~/.cache", "huggingface");
}

export function cacheFolder(): string {
  return expandHome(process.env.HF_HUB_CACHE || process.env.HUGGINGFACE_HUB_CACHE || join(hubHome(), "hub"));
}

/** The variable that forbids the network, if one does. */
export function findOfflineVariable(): string | undefined {
  const variable = process.env.HF_HUB_OFFLINE ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
  return isTrue(process.env[variable]) ? variable : undefined;
}

export function hubEndpoint(): string {
  return (process.env.HF_ENDPOINT || "https://huggingface.co").replace(/\/+$/, "");
}

export const isTokenDisabled = () => isTrue(process.env.HF_HUB_DISABLE_IMPLICIT_TOKEN);

function readSavedToken(path: string): string {
  try {
    return existsSync(path) ? readFileSync(path, "utf8").trim() : "";
  } catch (error) {
    throw new InputError(
      `Cannot read the hub token in ${path}: ${messageOf(error)}. Check HF_TOKEN_PATH, or set HF_TOKEN.`,
    );
  }
}

export function readAccessToken(): string | undefined {
  if (isTokenDisabled()) return undefined;
  const saved = expandHome(process.env.HF_TOKEN_PATH || join(hubHome(), "token"));
  const variable = process.env.HF_TOKEN ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
  const given = process.env[variable]?.trim();
  const token = given || readSavedToken(saved);
  // fetch would quote a malformed header, token and all, in its error.
  if (/[^!-~]/.test(token))
    throw new InputError(`The token in ${given ? variable : saved} is malformed. Set it again.`);
  return token || undefined;
}

/** The idle timeout for requests to the hub. */
export function readTimeoutSeconds(): number {
  const seconds = Number(process.env.HF_HUB_DOWNLOAD_TIMEOUT || DEFAULT_TIMEOUT_S);
  if (!(seconds > 0)) throw new InputError("HF_HUB_DOWNLOAD_TIMEOUT must be a positive number of seconds.");
  return Math.min(seconds, MAX_TIMEOUT_S);
}
