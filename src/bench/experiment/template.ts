// Fills in an entry's values: {name} from its matrix, and ${NAME} from the environment.
import type { Mistakes, Node, Scalar } from "./document.ts";

/** One combination of a matrix. */
export type Variables = Map<string, Node>;

const VARIABLE = /\$(\$)?\{([A-Za-z_]\w*)(?::-([^}]*))?\}/g;
/** Doubled braces belong to some other template language. */
const PLACEHOLDER = /(?<![${])\{([A-Za-z_][\w-]*)\}/g;
/** A large value in many placeholders, times a large matrix, could otherwise fill the memory. */
const MAX_FILLED_SIZE = 50_000_000;
const STRING_OVERHEAD = 32;

/** The name, if the text is one placeholder and nothing else. */
export function wholePlaceholder(text: string): string | undefined {
  return /^\{([\w-]+)\}$/.exec(text)?.[1];
}

export function listPlaceholders(node: Node): string[] {
  if (node.kind === "scalar") return [...node.text.matchAll(PLACEHOLDER)].map(([, name = ""]) => name);
  const children = node.kind === "list" ? node.items : [...node.pairs.values()].map(({ value }) => value);
  return children.flatMap(listPlaceholders);
}

export class Templates {
  /** Every variable that was read from the environment, with its value. */
  readonly taken = new Map<string, string>();
  readonly #env: NodeJS.ProcessEnv;
  readonly #mistakes: Mistakes;
  #filledSize = 0;

  constructor(env: NodeJS.ProcessEnv, mistakes: Mistakes) {
    this.#env = env;
    this.#mistakes = mistakes;
  }

  /** Fills in the matrix only, so the result is safe to show. Other names in braces stay as they are. */
  fillMatrix(node: Scalar, variables: Variables): string {
    this.#count(node, node.text);
    return node.text.replace(PLACEHOLDER, (whole, name) => {
      const value = variables.get(name);
      if (value === undefined) return whole;
      if (value.kind === "scalar") return this.#count(node, value.text);
      return (
        this.#mistakes.add(node, `${whole} has a list for a value, so it must be a whole argument of a command.`) ?? ""
      );
    });
  }

  fillEnvironment(place: { line: number }, text: string): string {
    return text.replace(VARIABLE, (whole, isEscaped, name, fallback) => {
      if (isEscaped) return whole.slice(1);
      const value = Object.hasOwn(this.#env, name) && this.#env[name];
      if (value) this.taken.set(name, this.#count(place, value));
      else if (fallback === undefined)
        this.#mistakes.add(place, `The environment variable ${name} is not set, or is empty. Export it.`);
      return value || (fallback ?? whole);
    });
  }

  fill(node: Scalar, variables: Variables): string {
    return this.fillEnvironment(node, this.fillMatrix(node, variables));
  }

  /** A whole placeholder keeps its value's type, so that a number stays a number. */
  toJson(node: Node, variables: Variables): unknown {
    if (node.kind === "list") return node.items.map((item) => this.toJson(item, variables));
    if (node.kind === "mapping")
      return Object.fromEntries([...node.pairs].map(([key, { value }]) => [key, this.toJson(value, variables)]));
    const whole = variables.get(wholePlaceholder(this.#count(node, node.text)) ?? "");
    if (whole) return this.toJson(whole, new Map());
    return typeof node.value === "string" ? this.fill(node, variables) : node.value;
  }

  #count(place: { line: number }, text: string): string {
    this.#filledSize += text.length + STRING_OVERHEAD;
    if (this.#filledSize > MAX_FILLED_SIZE)
      this.#mistakes.stop(place, `The matrix fills in more than ${MAX_FILLED_SIZE / 1e6} MB of text. Make it smaller.`);
    return text;
  }
}
