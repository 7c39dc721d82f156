// Translates a whole format to EBNF.
import { type Format, SPECIAL_DELIMITER, type Tag } from "../format.ts";
import { writeMatch } from "./automaton.ts";
import { ANY_CHAR } from "./char-set.ts";
import { EMPTY, literal, Rules } from "./ebnf.ts";
import { SchemaTranslator } from "./json-schema.ts";
import { Regex, writeBareChar } from "./regex.ts";

const ANY_LENGTH = { min: 0, max: Number.POSITIVE_INFINITY };

export const spellSpecialToken = (id: number) => `${SPECIAL_DELIMITER}${id}${SPECIAL_DELIMITER}`;

export interface Translation {
  ebnf: string;
  /** Those that the format's markers name. */
  specialTokenIds: number[];
}

/** With `dropsLeadingSpace`, the detokenizer removes a space from the start of the output. */
export function translate(
  format: Format,
  specialTokens: ReadonlyMap<number, string>,
  dropsLeadingSpace: boolean,
): Translation {
  const rules = new Rules();
  const translator = new FormatTranslator(rules, specialTokens);
  const root = translator.write(format);
  // The space is optional unless the text itself might start with one, which would be dropped in its place.
  const mayStartWithSpace = format.type === "regex" || format.type === "grammar" || format.type === "choice";
  const roots = [
    ...(dropsLeadingSpace ? [`" " ${root}`] : []),
    ...(dropsLeadingSpace && mayStartWithSpace ? [] : [root]),
  ];
  return { ebnf: rules.print(...roots), specialTokenIds: [...translator.specialTokenIds] };
}

class FormatTranslator {
  readonly specialTokenIds = new Set<number>();
  readonly #rules: Rules;
  readonly #specialTokensLongestFirst: [number, string][];

  constructor(rules: Rules, specialTokens: ReadonlyMap<number, string>) {
    this.#rules = rules;
    this.#specialTokensLongestFirst = [...specialTokens]
      .filter(([, text]) => text)
      .sort((a, b) => b[1].length - a[1].length);
  }

  readonly marker = (text: string): string => literal(this.#spell(text));

  /** Gives the symbols for `format`, followed by the `end` of the tag that it closes. Free text needs to know that. */
  write(format: Format, end = ""): string {
    const rules = this.#rules;
    switch (format.type) {
      case "any_text":
        return end
          ? this.#freeText([], end, false)
          : rules.repeat(writeBareChar(ANY_CHAR), 0, Number.POSITIVE_INFINITY);
      case "sequence":
        return (
          format.elements
            .map((element, at, { length }) => this.write(element, at === length - 1 ? end : ""))
            .join(" ") || this.marker(end)
        );
      case "or":
        return rules.add(...format.elements.map((element) => this.write(element, end)));
      case "triggered_tags":
        return this.#triggeredTags(format, end);
      case "tags_with_separator": {
        const tag = rules.add(...format.tags.map((each) => this.#tag(each)));
        const max = format.stop_after_first ? 0 : Number.POSITIVE_INFINITY;
        const some = `${tag} ${rules.repeat([`${this.marker(format.separator)} ${tag}`], 0, max)}`;
        return `${rules.add(some, ...(format.at_least_one ? [] : [EMPTY]))} ${this.marker(end)}`;
      }
      default:
        return `${this.#writeClosed(format)} ${this.marker(end)}`;
    }
  }

  #writeClosed(format: Format): string {
    const rules = this.#rules;
    switch (format.type) {
      case "json_schema":
        return new SchemaTranslator(rules, format.json_schema).writeJson();
      case "xml_parameters":
        return new SchemaTranslator(rules, format.json_schema).writeParameters(format.syntax, this.marker);
      case "const_string":
        return this.marker(format.value);
      case "choice":
        return rules.add(...format.choices.map(literal));
      case "regex":
        return rules.share(JSON.stringify(format), () =>
          writeMatch(rules, [new Regex(format.pattern, "full-match")], ANY_LENGTH, writeBareChar, ""),
        );
      case "grammar":
        return rules.include(format.grammar);
      default:
        return this.#tag(format as Tag);
    }
  }

  #tag({ begin, content, end }: Tag, trigger = ""): string {
    return `${literal(this.#spell(begin).slice(this.#spell(trigger).length))} ${this.write(content, end)}`;
  }

  #triggeredTags({ triggers, tags, stop_after_first }: Format & { type: "triggered_tags" }, end: string): string {
    const complete = (trigger: string) =>
      this.#rules.add(...tags.filter(({ begin }) => begin.startsWith(trigger)).map((tag) => this.#tag(tag, trigger)));
    const cases = triggers.map((trigger) => `(${this.marker(trigger)}, ${complete(trigger)})`);
    return this.#freeText(cases, end, !stop_after_first);
  }

  /** `TagDispatch` is XGrammar's rule for free text that is watched for markers. */
  #freeText(cases: string[], end: string, loops: boolean): string {
    const stop = `stop_eos=${!end}, stop_str=(${end && this.marker(end)})`;
    return this.#rules.add(`TagDispatch(${[...cases, stop, `loop_after_dispatch=${loops}`].join(", ")})`);
  }

  #spell(marker: string): string {
    let spelled = marker;
    for (const [id, text] of this.#specialTokensLongestFirst) {
      if (!spelled.includes(text)) continue;
      this.specialTokenIds.add(id);
      spelled = spelled.replaceAll(text, spellSpecialToken(id));
    }
    return spelled;
  }
}
