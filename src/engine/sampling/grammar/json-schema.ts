// Translates JSON Schema to EBNF. Every text of the grammar is valid under the schema, or the schema is refused.
// XGrammar 0.1.27 has a translator too, but it allows invalid values and unbounded whitespace; see docs/architecture.md.
import { InputError } from "../../../errors.ts";
import { bareValuePattern, type JsonSchema, type ParameterSyntax, SPECIAL_DELIMITER } from "../format.ts";
import { writeMatch } from "./automaton.ts";
import { ANY_CHAR, charsIn, subtract } from "./char-set.ts";
import { EMPTY, literal, type Rules } from "./ebnf.ts";
import { writeNumber } from "./json-numbers.ts";
import { createJsonCharWriter, isAnnotation, QUOTE, STRING_FORMATS, UNCOUNTED_FORMATS } from "./json-strings.ts";
import { type CharWriter, Regex, writeBareChar } from "./regex.ts";
import {
  hasType,
  type JsonType,
  listTypes,
  merge,
  notEnforced,
  type Schema,
  SchemaReader,
  schemaError,
} from "./schema-reader.ts";

const MAX_INDENT = 31;
const MAX_DEPTH = 100;
const UNLIMITED = Number.POSITIVE_INFINITY;
const INT32: Schema = { minimum: -(2 ** 31), maximum: 2 ** 31 - 1 };
const NUMBER_FORMATS = new Map<unknown, Schema>([
  [undefined, {}],
  ["int32", INT32],
  ...["int64", "float", "double"].map((format): [string, Schema] => [format, {}]),
]);

interface Property {
  name: string;
  schema: unknown;
  path: string;
  isRequired: boolean;
}

/** Counting characters while watching for markers takes too many states, so a string with a maximum length gets no `<`. */
function excludeMarkers(schema: Schema, syntax: ParameterSyntax): Schema {
  const pattern = schema.maxLength === undefined ? bareValuePattern(syntax) : `^[^<${SPECIAL_DELIMITER}]*$`;
  return { ...schema, pattern: [...(schema.pattern ?? []), pattern] };
}

export class SchemaTranslator {
  readonly #rules: Rules;
  readonly #root: JsonSchema;
  readonly #reader: SchemaReader;
  readonly #writeChar: CharWriter;
  /** By the schema's JSON, which also ends recursion. */
  readonly #ruleNames = new Map<string, string>();
  /** Nothing, a space, or a line break with its indent. */
  readonly #whitespace: string;
  readonly #comma: string;
  readonly #colon: string;
  #depth = 0;

  constructor(rules: Rules, root: JsonSchema) {
    this.#rules = rules;
    this.#root = root;
    this.#reader = new SchemaReader(root);
    this.#writeChar = createJsonCharWriter(rules);
    this.#whitespace = rules.add(EMPTY, '" "', `"\\n" ${rules.repeat(["[ \\t]"], 0, MAX_INDENT)}`);
    this.#comma = `"," ${this.#whitespace}`;
    this.#colon = rules.add('":"', '": "');
  }

  writeJson(): string {
    return this.#value(this.#root, "#");
  }

  /** The properties of an object schema, each between markers. */
  writeParameters(syntax: ParameterSyntax, marker: (text: string) => string): string {
    const { begin, separator, end } = syntax;
    const root = this.#reader.read(this.#root, "#");
    const keyword = ["anyOf", "oneOf", "enum", "propertyNames", "minProperties", "maxProperties"].find(
      (key) => key in root,
    );
    if (keyword) throw notEnforced("#", keyword, "in this model's tool calls");
    const writeValue = (schema: Schema, path: string): string[] => {
      const options = this.#listOptions(schema, path);
      if (options) return options.flatMap(([option, optionPath]) => writeValue(option, optionPath));
      const types = listTypes(schema);
      if (schema.enum) {
        const texts = this.#listValues(schema, path).map((value) =>
          typeof value === "string" ? value : JSON.stringify(value),
        );
        return texts.map((text) => `${literal(text)} ${marker(end)}`);
      }
      return types.map((type) => {
        if (type !== "string") return `${this.#rule({ ...schema, type: [type] }, path)} ${marker(end)}`;
        const bare = excludeMarkers(schema, syntax);
        return this.#rules.share(JSON.stringify(bare), () => this.#string(bare, path, writeBareChar, marker(end)));
      });
    };
    return this.#listProperties(root, "#").reduceRight((rest, { name, schema, path, isRequired }) => {
      const value = this.#rules.add(...writeValue(this.#reader.read(schema, path), path));
      const present = `${marker(begin)} ${literal(name)} ${marker(separator)} ${value} ${rest}`;
      return this.#rules.add(present, ...(isRequired ? [] : [rest]));
    }, EMPTY);
  }

  #value(given: unknown, path: string): string {
    const reference = (given as { $ref?: string } | null)?.$ref;
    return this.#rule(this.#reader.read(given, path), reference ?? path);
  }

  #rule(schema: Schema, path: string): string {
    const key = JSON.stringify(schema);
    let name = this.#ruleNames.get(key);
    if (name) return name;
    name = this.#rules.declare();
    this.#ruleNames.set(key, name);
    if (++this.#depth > MAX_DEPTH) throw new InputError(`it nests over ${MAX_DEPTH} schemas`);
    const alternatives = this.#alternatives(schema, path);
    this.#depth--;
    if (alternatives.length === 0) throw schemaError(path, "no value can match");
    return this.#rules.define(name, alternatives);
  }

  #alternatives(schema: Schema, path: string): string[] {
    const options = this.#listOptions(schema, path);
    if (options) return options.map(([option, optionPath]) => this.#rule(option, optionPath));
    if (schema.enum) return this.#listValues(schema, path).map((value) => literal(JSON.stringify(value)));
    const types = listTypes(schema);
    const distinct = types.filter((type) => type !== "integer" || !types.includes("number"));
    return distinct.flatMap((type) => this.#typed(type, schema, path));
  }

  /** The options of `anyOf` or `oneOf`, each with the keywords beside it. */
  #listOptions(schema: Schema, path: string): [Schema, string][] | undefined {
    const keyword = schema.anyOf ? "anyOf" : "oneOf";
    const { [keyword]: given, ...shared } = schema;
    const options = given?.map((option, index): [Schema, string] => {
      const optionPath = `${path}/${keyword}/${index}`;
      return [merge(shared, this.#reader.read(option, optionPath), optionPath), optionPath];
    });
    const overlaps = ([a]: [Schema, string], index: number) =>
      options?.slice(0, index).some(([b]) => !this.#reader.areDisjoint(a, b, path));
    if (keyword === "oneOf" && options?.some(overlaps)) {
      throw schemaError(path, "the keyword oneOf cannot be enforced if a value might match two options. Use anyOf");
    }
    return options?.filter(([option]) => option.type?.length !== 0);
  }

  #listValues({ enum: values = [], type: types, ...rest }: Schema, path: string): unknown[] {
    const [keyword] = Object.keys(rest);
    if (keyword) throw notEnforced(path, keyword, "together with enum or const");
    return values.filter((value) => types?.some((type) => hasType(value, type)) ?? true);
  }

  #typed(type: JsonType, schema: Schema, path: string): string[] {
    switch (type) {
      case "null":
        return ['"null"'];
      case "boolean":
        return ['"true"', '"false"'];
      case "string":
        return [`${QUOTE} ${this.#string(schema, path, this.#writeChar, QUOTE)}`];
      case "array":
        return this.#array(schema, path);
      case "object":
        return this.#object(schema, path);
      default: {
        const implied = STRING_FORMATS.has(schema.format) ? {} : NUMBER_FORMATS.get(schema.format);
        if (!implied) throw notEnforced(path, "format", `as "${schema.format}"`);
        const alternatives = writeNumber(this.#rules, type, merge(schema, implied, path));
        if (!alternatives) throw notEnforced(path, "multipleOf", `as ${schema.multipleOf} over so wide a range`);
        return alternatives;
      }
    }
  }

  #string(schema: Schema, path: string, write: CharWriter, next: string): string {
    const { pattern: patterns = [], format, minLength: min = 0, maxLength = UNLIMITED } = schema;
    if (min > maxLength) throw schemaError(path, "minLength is above maxLength");
    const known = STRING_FORMATS.get(format);
    if (format !== undefined && !known && !isAnnotation(format, patterns.length > 0)) {
      throw notEnforced(path, "format", `as "${format}"`);
    }
    if (!known && patterns.length === 0) return this.#rules.repeat(write(ANY_CHAR), min, maxLength, next);
    try {
      const alone = known && patterns.length === 0 ? new Regex(known, "full-match") : undefined;
      const direct = alone?.toEbnf(this.#rules, { min, max: maxLength }, write, next);
      if (direct) return direct;
      const { source = known, max = maxLength } = UNCOUNTED_FORMATS.get(format) ?? {};
      const regexes = patterns.map((pattern) => new Regex(pattern, "search"));
      if (source) regexes.push(new Regex(source, "full-match"));
      return writeMatch(this.#rules, regexes, { min, max: Math.min(max, maxLength) }, write, next);
    } catch (error) {
      throw error instanceof InputError ? schemaError(path, error.message) : error;
    }
  }

  #array(schema: Schema, path: string): string[] {
    const { prefixItems = [], items = true, minItems: min = 0, maxItems = UNLIMITED } = schema;
    const max = items === false ? Math.min(maxItems, prefixItems.length) : maxItems;
    if (min > max) return [];
    const empty = min === 0 ? ['"[]"'] : [];
    if (max === 0) return empty;
    const close = `${this.#whitespace} "]"`;
    const item = (index: number) =>
      index < prefixItems.length
        ? this.#value(prefixItems[index], `${path}/prefixItems/${index}`)
        : this.#value(items, `${path}/items`);
    const listed = Math.min(Math.max(prefixItems.length, 1), max);
    const more = listed < max ? [`${this.#comma} ${item(listed)}`] : [];
    let rest = this.#rules.repeat(more, Math.max(min - listed, 0), max - listed, close);
    for (let index = listed - 1; index > 0; index--) {
      rest = this.#rules.add(`${this.#comma} ${item(index)} ${rest}`, ...(index >= min ? [close] : []));
    }
    return [...empty, `"[" ${this.#whitespace} ${item(0)} ${rest}`];
  }

  #listProperties({ properties = {}, required = [], additionalProperties = true }: Schema, path: string): Property[] {
    const requiredNames = new Set(required);
    return [...new Set([...Object.keys(properties), ...required])]
      .map((name) => ({
        name,
        schema: Object.hasOwn(properties, name) ? properties[name] : additionalProperties,
        path: `${path}/properties/${name}`,
        isRequired: requiredNames.has(name),
      }))
      .filter(({ schema, isRequired }) => schema !== false || isRequired);
  }

  /** Listed properties come in order. Others follow only if there is no list, or `additionalProperties` asks for them. */
  #object(schema: Schema, path: string): string[] {
    const { additionalProperties = !schema.properties, minProperties = 0, maxProperties = UNLIMITED } = schema;
    const listed = this.#listProperties(schema, path);
    const requiredCount = listed.filter(({ isRequired }) => isRequired).length;
    // A grammar can neither count optional properties nor keep a name from being repeated.
    if (minProperties > Math.max(requiredCount, 1))
      throw notEnforced(path, "minProperties", "above the number required");
    if (maxProperties < listed.length) throw notEnforced(path, "maxProperties", "below the number listed");
    const names = [...Object.keys(schema.properties ?? {}), ...(schema.required ?? [])];
    const nameSchema = merge(this.#reader.read(schema.propertyNames ?? true, path), { type: ["string"] }, path);
    // zod's record of an enum both requires the names and lists them here.
    const onlyNames = nameSchema.enum && names.length > 0 ? this.#listValues(nameSchema, path) : undefined;
    const allowsNames = onlyNames
      ? names.every((name) => onlyNames.includes(name))
      : JSON.stringify(nameSchema) === '{"type":["string"]}';
    if (names.length > 0 && !allowsNames) {
      throw notEnforced(path, "propertyNames", "together with properties or required");
    }

    const close = `${this.#whitespace} "}"`;
    const extraCount = additionalProperties === false || onlyNames ? 0 : maxProperties - listed.length;
    // `rest` follows a property. `first` starts the object, if the properties before are all left out.
    let rest = close;
    let first: string | undefined;
    if (extraCount > 0) {
      const name = names.length > 0 ? `${QUOTE} ${this.#otherName(names)}` : this.#rule(nameSchema, path);
      const extra = `${name} ${this.#colon} ${this.#value(additionalProperties, `${path}/additionalProperties`)}`;
      const extras = (max: number) => this.#rules.repeat([`${this.#comma} ${extra}`], 0, max, close);
      rest = extras(extraCount);
      first = `${extra} ${extras(extraCount - 1)}`;
    }
    let mayEnd = true;
    for (const property of listed.toReversed()) {
      const value = this.#value(property.schema, property.path);
      const present = this.#rules.add(`${literal(JSON.stringify(property.name))} ${this.#colon} ${value} ${rest}`);
      first = property.isRequired ? present : this.#rules.add(present, ...(first ? [first] : []));
      mayEnd &&= !property.isRequired;
      rest = this.#rules.add(`${this.#comma} ${first}`, ...(mayEnd ? [close] : []));
    }
    const filled = first ? [`"{" ${this.#whitespace} ${first}`] : [];
    return requiredCount + minProperties === 0 ? ['"{}"', ...filled] : filled;
  }

  /** The rest of a string that is none of `names`. */
  #otherName(names: readonly string[]): string {
    const firstChars = [...new Set(names.flatMap(([char]) => char ?? []))];
    const follow = (char: string) => names.flatMap((name) => (name.startsWith(char) ? name.slice(char.length) : []));
    const anyRest = this.#string({}, "#", this.#writeChar, QUOTE);
    const same = firstChars.flatMap((char) =>
      this.#writeChar(charsIn(char)).map((item) => `${item} ${this.#otherName(follow(char))}`),
    );
    const other = this.#writeChar(subtract(ANY_CHAR, charsIn(firstChars.join("")))).map((item) => `${item} ${anyRest}`);
    return this.#rules.add(...same, ...other, ...(names.includes("") ? [] : [QUOTE]));
  }
}
