// A server's command, given as one argument. It is split into words as a shell would, but no shell runs it.
import { split } from "shlex";
import { InputError, messageOf } from "../../errors.ts";
import { SECRET_NAME } from "../targets/secrets.ts";
import { type LaunchOptions, listKeysIn } from "./launch.ts";

export interface ServerCommand extends Required<Pick<LaunchOptions, "command" | "env" | "secrets">> {
  /** The command as given, with its secrets hidden. */
  name: string;
}

const ASSIGNMENT = /^([a-z_]\w*)=(.*)$/is;
/** As in HF_HUB_DISABLE_IMPLICIT_TOKEN=1. */
const SWITCH = /^(0|1|true|false)$/i;
const SHELL_OPERATOR = /^(&&?|\|\|?|;|[12&]?>.*|<)$/;

/** `what` names the text in an error, which can't quote it: it may hold a key. */
export function splitWords(text: string, what: string): string[] {
  try {
    return split(text);
  } catch (error) {
    throw new InputError(`Can't split ${what} into words: ${messageOf(error)}. Check its quotes.`);
  }
}

/** A word may hold words of its own: a script for `sh -c`, JSON, a header, or a URL's query. */
function splitFurther(word: string): string[] {
  return word
    .replace(/"\s*:\s*"|:\s+(?:(?:bearer|basic)\s+)?/gi, "=")
    .split(/[\s"'{},;?&]+/)
    .filter(Boolean);
}

/** The values of flags and variables that are named like secrets, and the passwords in URLs. */
function findSecrets(words: string[]): string[] {
  return words.flatMap((word, at) => {
    // There may be several names, as in --env=HF_TOKEN=...
    const named = [...word.matchAll(/([\w-]+)=(?=(.+))/gs)].find(([, name = ""]) => SECRET_NAME.test(name));
    if (named && !/[\s?]/.test(word.slice(0, named.index))) return named[2] as string;
    const password = /:\/\/[^/:@]*:([^/]+)@/.exec(word)?.[1];
    if (password) return password;
    // A flag may take several keys.
    const flag = words.slice(0, at + 1).findLast((each) => each.startsWith("-")) ?? "";
    return flag !== word && SECRET_NAME.test(flag) && !flag.includes("=") ? word : [];
  });
}

export function parseServerCommand(text: string, what: string): ServerCommand {
  const words = splitWords(text, what);
  const operator = words.find((word) => SHELL_OPERATOR.test(word));
  if (operator !== undefined)
    throw new InputError(
      `No shell runs ${what}, so it can't have ${operator}. Put that part in a script, and name the script.`,
    );
  const programAt = words.findIndex((word) => !ASSIGNMENT.test(word));
  if (programAt < 0) throw new InputError(`There is no program in ${what}.`);
  const env = Object.fromEntries(words.slice(0, programAt).map((word) => ASSIGNMENT.exec(word)?.slice(1) ?? []));
  const found = [words, ...words.map(splitFurther)].flatMap(findSecrets);
  const secrets = [...new Set(found)].filter((value) => !SWITCH.test(value));
  // The user's shell may have put a key anywhere. The longest go first, since one may hold another.
  const hidden = [...secrets, ...listKeysIn(process.env)].sort((a, b) => b.length - a.length);
  const hide = (word: string) => hidden.reduce((shown, secret) => shown.replaceAll(secret, "[hidden]"), word);
  return { name: words.map(hide).join(" "), command: words.slice(programAt), env, secrets };
}
