import { InputError } from "../errors.ts";
import { optionName } from "./options.ts";
import type { GenerationSettings, PipelineOptions } from "./types.ts";

/** A field of a request, by its name in the library. */
export type RequestField = keyof GenerationSettings | "text" | "tokenIds" | "messages";

/** How a front end spells names: `topP` is `--top-p` on the command line, and `top_p` in OpenAI's API. */
export interface Spelling {
  field(name: RequestField): string;
  option(name: keyof PipelineOptions): string;
}

const LIBRARY_SPELLING: Spelling = { field: (name) => name, option: optionName };

/** A bad request whose message names fields or engine options. `message` has the library's spelling of them. */
export class FieldError extends InputError {
  /** The field at fault, if there is a single one. */
  readonly field: RequestField | undefined;
  /** Leads from the field to the value at fault, as in `[2].content`. */
  readonly path: string;
  /** Gives the message in another front end's spelling. */
  readonly render: (spelling: Spelling) => string;

  constructor(field: RequestField | undefined, render: (spelling: Spelling) => string, path = "") {
    super(render(LIBRARY_SPELLING));
    this.field = field;
    this.path = path;
    this.render = render;
  }
}

/** The usual case: the message is the field's name, followed by `problem`. */
export function invalidField(name: RequestField, problem: string): FieldError {
  return new FieldError(name, ({ field }) => `${field(name)} ${problem}.`);
}
