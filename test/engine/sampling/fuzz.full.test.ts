// XGrammar's optimizer has accepted texts that a grammar does not, so random grammars are checked on every short text.
import fc from "fast-check";
import { expect, test } from "vitest";
import { campaign } from "../../support/fuzz.ts";
import { createAcceptor } from "./support.ts";

const TEXTS = [""];
for (const text of TEXTS) if (text.length < 4) TEXTS.push(...[..."abc"].map((char) => text + char));

const word = fc.string({ unit: fc.constantFrom(..."abc"), minLength: 1, maxLength: 3 });

/** One language, as a regular expression and as GBNF, whose parts may be rules of their own. */
const { language } = fc.letrec((tie) => {
  const joined = (separator: string) =>
    fc.array(tie("language"), { minLength: 2, maxLength: 4 }).map((parts) => ({
      pattern: `(?:${parts.map(({ pattern }) => pattern).join(separator)})`,
      write: (rules) => `(${parts.map(({ write }) => write(rules)).join(` ${separator} `)})`,
    }));
  return {
    language: fc.oneof(
      { maxDepth: 3, depthSize: "large" },
      word.map((text) => ({ pattern: `(?:${text})`, write: () => `"${text}"` })),
      fc.constantFrom("[ab]", "[bc]", "[ac]", "[^a]").map((pattern) => ({ pattern, write: () => pattern })),
      joined("|"),
      joined("|"),
      joined(""),
      fc.tuple(tie("language"), fc.constantFrom("?", "*", "+", "{2}", "{0,2}")).map(([part, count]) => ({
        pattern: `(?:${part.pattern}${count})`,
        write: (rules) => `(${part.write(rules)}${count})`,
      })),
      tie("language").map(({ pattern, write }) => ({ pattern, write: (rules) => `r${rules.push(write(rules)) - 1}` })),
    ),
  };
});

function expectLanguage(format, pattern: string) {
  const accepts = createAcceptor(format);
  const expected = new RegExp(`^(?:${pattern})$`);
  expect(TEXTS.filter((text) => accepts(text))).toEqual(TEXTS.filter((text) => expected.test(text)));
}

const check = (arbitrary, body) => fc.assert(fc.property(arbitrary, body), campaign(200));
const alternatives = fc.array(language, { minLength: 2, maxLength: 5 });
const toPattern = (parts) => parts.map(({ pattern }) => pattern).join("|");

test("a list of choices accepts just those", () => {
  check(fc.uniqueArray(word, { minLength: 3, maxLength: 12 }), (choices) =>
    expectLanguage({ type: "choice", choices }, choices.join("|")),
  );
});

test("a pattern accepts what JavaScript's does", () => {
  check(alternatives.map(toPattern), (pattern) => expectLanguage({ type: "regex", pattern }, pattern));
});

test("a grammar accepts what the same regular expression does", () => {
  const grammars = alternatives.map((parts) => {
    const rules = [];
    const root = parts.map(({ write }) => write(rules)).join(" | ");
    return [[`root ::= ${root}`, ...rules.map((body, at) => `r${at} ::= ${body}`)].join("\n"), toPattern(parts)];
  });
  check(grammars, ([grammar, pattern]) => expectLanguage({ type: "grammar", grammar }, pattern));
});
