// EBNF for JSON strings: escapes, and the formats that can be enforced.
import { ANY_CHAR, type CharSet, charsIn, includes, subtract, union } from "./char-set.ts";
import { charClass, literal, type Rules } from "./ebnf.ts";
import type { CharWriter } from "./regex.ts";

export const QUOTE = literal('"');
const BACKSLASH = literal("\\");
const HEX = "[0-9a-fA-F]";
const NEEDS_ESCAPE: CharSet = union([[0, 0x1f], ...charsIn('"\\')]);

/** Only a string that takes any character may use `\u`, and never for half of a surrogate pair. */
export function createJsonCharWriter(rules: Rules): CharWriter {
  return (set) => {
    const bare = subtract(set, NEEDS_ESCAPE);
    const escapes: string[] = [];
    if (subtract(ANY_CHAR, set).length === 0) {
      const pair = `"u" [dD] [89abAB] ${HEX} ${HEX} ${BACKSLASH} "u" [dD] [c-fC-F] ${HEX} ${HEX}`;
      const single = [`"u" [0-9a-cefA-CEF] ${HEX} ${HEX} ${HEX}`, `"u" [dD] [0-7] ${HEX} ${HEX}`];
      escapes.push(charClass(charsIn('"\\/bfnrt')), ...single, pair);
    } else {
      const chars = bare.length > 0 ? '"\\\b\f\n\r\t' : String.fromCharCode(...Array(0x80).keys());
      for (const char of chars) {
        if (includes(set, char.charCodeAt(0))) escapes.push(literal(JSON.stringify(char).slice(2, -1)));
      }
    }
    return [
      ...(bare.length > 0 ? [charClass(bare)] : []),
      ...(escapes.length > 0 ? [`${BACKSLASH} ${rules.add(...escapes)}`] : []),
    ];
  };
}

const YEAR = String.raw`[1-9]\d{3}`;
const MULTIPLE_OF_4 = "[2468][048]|[13579][26]";
const LEAP_YEAR = String.raw`[1-9]\d(0[48]|${MULTIPLE_OF_4})|(${MULTIPLE_OF_4})00`;
const MONTH_AND_DAY = String.raw`(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31`;
const DATE = `(${YEAR}-(${MONTH_AND_DAY})|(${LEAP_YEAR})-02-29)`;
const HOUR_AND_MINUTE = String.raw`([01]\d|2[0-3]):[0-5]\d`;
const TIME = String.raw`${HOUR_AND_MINUTE}:[0-5]\d(\.\d{1,6})?(Z|[+-]${HOUR_AND_MINUTE})`;
const DURATION_TIME = String.raw`T(\d{1,5}H(\d{1,5}M(\d{1,5}S)?)?|\d{1,5}M(\d{1,5}S)?|\d{1,5}S)`;
const DURATION_DATE = String.raw`(\d{1,4}Y(\d{1,4}M(\d{1,4}D)?)?|\d{1,4}M(\d{1,4}D)?|\d{1,4}D)`;
const LABEL = "[a-z0-9]([a-z0-9-]{0,30}[a-z0-9])?";
const HOST = String.raw`(${LABEL}\.){1,4}[a-z]{2,12}`;
const OCTET = String.raw`(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`;
const GROUP = "[0-9a-f]{1,4}";
const groups = (max: number) => (max > 0 ? `(${GROUP}(:${GROUP}){0,${max - 1}})?` : "");
const SHORT_IPV6 = Array.from({ length: 8 }, (_, before) => `${groups(before)}::${groups(7 - before)}`);
const URI_CHAR = String.raw`([\w.~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})`;

/** Each matches the usual way to write a valid value, and nothing invalid, such as 30 February. */
export const STRING_FORMATS: ReadonlyMap<unknown, string> = new Map([
  ["date", DATE],
  ["time", TIME],
  ["date-time", `${DATE}T${TIME}`],
  ["duration", String.raw`P(${DURATION_DATE}(${DURATION_TIME})?|${DURATION_TIME}|\d{1,4}W)`],
  ["email", String.raw`[\w+-]{1,20}(\.[\w+-]{1,20}){0,2}@${HOST}`],
  ["hostname", `${HOST}|${LABEL}`],
  ["ipv4", String.raw`(${OCTET}\.){3}${OCTET}`],
  ["ipv6", [`(${GROUP}:){7}${GROUP}`, ...SHORT_IPV6].join("|")],
  ["uuid", "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"],
  ["uri", String.raw`[a-z][a-z0-9+]{1,15}://(${HOST}|${LABEL})(:[1-9]\d{0,3})?(/${URI_CHAR}{0,400})?(#[\w-]{0,63})?`],
  // Pydantic's names.
  ...[1, 3, 4, 5, 6, 7, 8].map((version): [string, string] => [
    `uuid${version}`,
    `[0-9a-f]{8}-[0-9a-f]{4}-${version}[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}`,
  ]),
]);

const ANY_LABEL = "[a-z0-9]+(-[a-z0-9]+)*";
const ANY_HOST = String.raw`(${ANY_LABEL}\.)+[a-z]{2,}`;

/**
 * For a format that has a pattern or lengths beside it, where counting each part's characters would take too many states.
 * Within `max` characters, no label of a host and no mailbox's name can be too long.
 */
export const UNCOUNTED_FORMATS: ReadonlyMap<unknown, { source: string; max?: number }> = new Map([
  ["email", { source: String.raw`[\w+-]+(\.[\w+-]+)*@${ANY_HOST}`, max: 64 }],
  ["hostname", { source: `${ANY_HOST}|${ANY_LABEL}`, max: 63 }],
  ["uri", { source: String.raw`[a-z]{2,}://(${ANY_HOST}|${ANY_LABEL})(:[1-9]\d{0,3})?(/${URI_CHAR}*)?(#[\w-]*)?` }],
]);

const FREE_FORMATS = ["password", "binary", "path"];
const OTHER_STANDARD_FORMATS = /^(idn-|iri|uri-|regex$)|json-pointer$/;

/** Whether a format asks for nothing more. zod gives its own formats, such as `ulid`, the pattern that defines them. */
export function isAnnotation(format: string, hasPattern: boolean): boolean {
  return FREE_FORMATS.includes(format) || (hasPattern && !OTHER_STANDARD_FORMATS.test(format));
}
