type Word = readonly number[];

/** Bans a word's last token wherever the tokens before it, the prompt's included, are the rest of the word. */
export class BadWords {
  readonly #always: number[] = [];
  readonly #byLastButOne = new Map<number, Word[]>();

  constructor(words: readonly Word[]) {
    for (const word of words) {
      const lastButOne = word.at(-2);
      if (lastButOne === undefined) this.#always.push(...word);
      else if (!this.#byLastButOne.get(lastButOne)?.push(word)) this.#byLastButOne.set(lastButOne, [word]);
    }
  }

  get dependOnTokens(): boolean {
    return this.#byLastButOne.size > 0;
  }

  /** What may not follow the first `length` of `tokens`. */
  bannedAfter(tokens: Int32Array, length: number): readonly number[] {
    const words = this.#byLastButOne.get(tokens[length - 1] as number);
    if (!words) return this.#always;
    const begun = words.filter((word) => {
      const start = length - (word.length - 1);
      return word.every((token, at) => at === word.length - 1 || tokens[start + at] === token);
    });
    return [...this.#always, ...begun.map((word) => word.at(-1) as number)];
  }
}
