// Parses a template with the library, after adjusting its tokens where the library's grammar differs from Jinja's.
import { parse, tokenize } from "@huggingface/jinja";

export interface Token {
  type: string;
  value: string;
  /** How many brackets enclose it. The syntax tree keeps an operator's token, but not its parentheses. */
  depth?: number;
}

/** A node of the library's syntax tree. Which fields it has depends on `type`. */
export interface Node {
  type: string;
  [field: string]: unknown;
}

export interface BinaryNode extends Node {
  operator: Token;
  left: Node;
  right: Node;
}

const OPENING = /^Open(Paren|SquareBracket|CurlyBracket)$/;
const CLOSING = /^Close(Paren|SquareBracket|CurlyBracket)$/;
const ARGUMENT_START = /^(Identifier|StringLiteral|NumericLiteral|OpenSquareBracket|OpenCurlyBracket)$/;
const AFTER_TEST = ["and", "or", "else", "if"];
export const COMPARISONS = ["==", "!=", "<", "<=", ">", ">=", "in", "not in"];

/** Jinja's `trim_blocks` and `lstrip_blocks`. The library's own would also change string literals. */
function trimAroundBlocks(tokens: Token[]): void {
  for (const [at, token] of tokens.entries()) {
    if (token.type !== "Text") continue;
    if (/^(OpenStatement|Comment)$/.test(tokens[at + 1]?.type ?? "")) {
      token.value = token.value.replace(at === 0 ? /(?<=^|\n)[ \t]+$/ : /(?<=\n)[ \t]+$/, "");
    }
    if (/^(CloseStatement|Comment)$/.test(tokens[at - 1]?.type ?? "")) token.value = token.value.replace(/^\n/, "");
  }
}

function markDepths(tokens: Token[]): void {
  let depth = 0;
  for (const token of tokens) {
    if (CLOSING.test(token.type)) depth--;
    token.depth = depth;
    if (OPENING.test(token.type)) depth++;
  }
}

/** The index just past an argument such as `a.b[0]`, which starts at `start`. */
function findArgumentEnd(tokens: Token[], start: number): number {
  const depth = tokens[start]?.depth as number;
  const continues = ({ type, depth: own = 0 }: Token, previous: Token) =>
    own > depth ||
    previous.type === "Dot" ||
    (own === depth && (type === "Dot" || OPENING.test(type) || CLOSING.test(type)));
  let end = start + 1;
  while (end < tokens.length && continues(tokens[end] as Token, tokens[end - 1] as Token)) end++;
  return end;
}

/** The library's tests take no argument, but its filters do. So `x is not sameas y` becomes a filter `is not sameas`. */
function turnTestsIntoFilters(tokens: Token[]): void {
  const isWord = (at: number, ...words: string[]) =>
    tokens[at]?.type === "Identifier" && words.includes(tokens[at].value);
  for (let at = 0; at < tokens.length; at++) {
    if (!isWord(at, "is") || tokens[at - 1]?.type === "Dot") continue;
    const words = tokens.slice(at, at + (isWord(at + 1, "not") ? 3 : 2)).map(({ value }) => value);
    tokens.splice(at, words.length, { type: "Pipe", value: "|" }, { type: "Identifier", value: words.join(" ") });
    if (!ARGUMENT_START.test(tokens[at + 2]?.type ?? "") || isWord(at + 2, ...AFTER_TEST)) continue;
    tokens.splice(findArgumentEnd(tokens, at + 2), 0, { type: "CloseParen", value: ")" });
    tokens.splice(at + 2, 0, { type: "OpenParen", value: "(" });
  }
}

/** The library reads `a + b ~ c` as `(a + b) ~ c`, and `a < b < c` as `(a < b) < c`. */
function regroup(node: BinaryNode): void {
  const { operator, right } = node;
  const left = node.left as BinaryNode;
  if (left.type !== "BinaryExpression" || left.operator.depth !== operator.depth) return;
  const inner = { type: "BinaryExpression", operator, right };
  if (operator.value === "~" && ["+", "-"].includes(left.operator.value)) {
    Object.assign(node, { operator: left.operator, left: left.left, right: { ...inner, left: left.right } });
  } else if (COMPARISONS.includes(operator.value) && [...COMPARISONS, "and"].includes(left.operator.value)) {
    const middle = left.operator.value === "and" ? (left.right as BinaryNode).right : left.right;
    Object.assign(node, { operator: { ...operator, value: "and" }, right: { ...inner, left: middle } });
  }
}

function regroupAll(tree: unknown): void {
  if (typeof tree !== "object" || tree === null) return;
  for (const child of tree instanceof Map ? [...tree] : Object.values(tree)) regroupAll(child);
  if ((tree as Node).type === "BinaryExpression") regroup(tree as BinaryNode);
}

const RAW_BLOCK = /\{%(-?)\s*raw\s*(?:-%\}\s*|%\})(.*?)(?:\s*\{%-|(?<=\n)[ \t]*\{%|\{%)\s*endraw\s*(-?)%\}/gs;

/** The library has no `raw` block, so its text becomes a string literal. The `if` keeps the whitespace control. */
const rewriteRawBlock = (_: string, before: string, text: string, after: string) =>
  `{%${before} if true %}{{ ${JSON.stringify(text)} }}{% endif ${after}%}`;

export function parseTemplate(source: string): Node {
  const prepared = source
    .replace(/\r\n?/g, "\n")
    .replace(RAW_BLOCK, rewriteRawBlock)
    // transformers' `generation` block prints its body, in a scope of its own. So does this filter block.
    .replace(/(?<=\{%-?\s*)(end)?generation(?=\s*-?%\})/g, (_, end) => (end ? "endfilter" : "filter string"));
  const tokens: Token[] = tokenize(prepared);
  trimAroundBlocks(tokens);
  markDepths(tokens);
  turnTestsIntoFilters(tokens);
  const program = parse(tokens as Parameters<typeof parse>[0]);
  regroupAll(program);
  return program as unknown as Node;
}
