// A server's command, given as one argument. It is split into words as a shell would, but no shell runs it.
import { split } from "shlex";
import { InputError, messageOf } from "../../errors.ts";
import { SECRET_NAME } from "../targets/secrets.ts";
import type { LaunchOptions } from "./launch.ts";

export interface ServerCommand extends Required<Pick<LaunchOptions, "command" | "env" | "secrets">> {
  /** The command as given, with its secrets hidden. */
  name: string;
}

const ASSIGNMENT = /^([a-z_]\w*)=(.*)$/is;
const SHELL_OPERATOR = /^(&&?|\|\|?|;|[12&]?>.*|<)$/;

/** `what` names the text in an error, which can't quote it: it may hold a key. */
export function splitWords(text: string, what: string): string[] {
  try {
    return split(text);
  } catch (error) {
    throw new InputError(`Can't split ${what} into words: ${messageOf(error)}. Check its quotes.`);
  }
}

/** The values of flags and variables that are named like secrets, and the passwords in URLs. */
function findSecrets(words: string[]): string[] {
  return words.flatMap((word, at) => {
    const [, name = "", value = ""] = /^([\w-]+)=(.+)/s.exec(word) ?? [];
    if (SECRET_NAME.test(name)) return value;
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
  const secrets = findSecrets(words);
  const hide = (word: string) => secrets.reduce((shown, secret) => shown.replaceAll(secret, "[hidden]"), word);
  return { name: words.map(hide).join(" "), command: words.slice(programAt), env, secrets };
}
