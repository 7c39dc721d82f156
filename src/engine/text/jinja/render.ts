// `@huggingface/jinja` parses and runs a template: statements, scopes, macros, slices and arithmetic. But its values
// behave like JavaScript's, so this folder gives them Python's behaviour, and throws where it has none to give.
//
// Of 300 real templates, the library alone rendered 242 differently from transformers, and `minijinja-js` 2.11 did 232.
// Only the first can be corrected from outside. That overrides private methods, so its version is pinned.
import { Environment, Interpreter } from "@huggingface/jinja";
import { checkpoint } from "../job-queue.ts";
import { lookUp } from "./attributes.ts";
import { applyFilter, applyTest, GLOBAL_FUNCTIONS } from "./builtins.ts";
import { escapeHtml, interpolate, isMarkup, toText } from "./format.ts";
import { type BinaryNode, COMPARISONS, type Node } from "./parse.ts";
import {
  bindBuiltin,
  bool,
  buildDict,
  expectInteger,
  float,
  int,
  isNumber,
  iterate,
  list,
  markup,
  str,
  tuple,
  typeName,
  unsupported,
  type Value,
  wrap,
} from "./values.ts";

/** The library's interpreter, with the private methods that are used here. */
const LibraryInterpreter = Interpreter as unknown as new () => {
  evaluate(node: Node | undefined, scope: Environment): Value;
  evaluateBlock(nodes: Node[], scope: Environment): Value;
  evaluateCallArguments(nodes: Node[], scope: Environment): Value[];
  applyFilter(value: Value, filter: Node, scope: Environment): Value;
  renderBlock(nodes: Node[], scope: Environment): string;
  renderFor(node: Node, scope: Environment): string;
};

/** The nodes that print nothing of their own, or that the library prints correctly. */
const STATEMENTS = new Set(["StringLiteral", "If", "For", "Set", "Macro", "Comment"]);
const CONSTANTS = { true: true, True: true, false: false, False: false, none: null, None: null };

/** A node that the library evaluates by calling back. */
const callback = (run: (scope: Environment) => Value): Node => ({ type: "Callback", run });

/** The library defines the function `namespace` anew in every scope, which hides a variable of that name. */
function findNamespaceScope(scope: Environment): Environment {
  const isFunction = scope.variables.get("namespace")?.type === "FunctionValue";
  return isFunction && scope.parent ? findNamespaceScope(scope.parent) : scope;
}

/** The operators on strings and lists. The library would turn `"a" + 1` into `"a1"`, where Python raises. */
function combine(operator: string, left: Value, right: Value): Value {
  if (operator === "+" && left.type === "StringValue" && right.type === "StringValue") {
    // Adding a string to one that is marked `safe` escapes it.
    return isMarkup(left) || isMarkup(right)
      ? markup(escapeHtml(left) + escapeHtml(right))
      : str(left.value + right.value);
  }
  if (operator === "+" && left.type === right.type && (left.type === "ArrayValue" || left.type === "TupleValue")) {
    return (left.type === "ArrayValue" ? list : tuple)(left.value.concat(right.value as Value[]));
  }
  if (operator === "*" && left.type === "StringValue") return str(left.value.repeat(Math.max(0, expectInteger(right))));
  if (operator === "%" && left.type === "StringValue")
    return str(interpolate(left.value, right.type === "TupleValue" ? right.value : [right]));
  throw unsupported(`${typeName(left)} ${operator} ${typeName(right)}`);
}

class PythonInterpreter extends LibraryInterpreter {
  /** Set from a `break` or `continue` to the end of that iteration. The library would drop the iteration's text. */
  #jump: string | undefined;

  override evaluate(node: Node | undefined, scope: Environment): Value {
    switch (node?.type) {
      case "Callback":
        return (node.run as (scope: Environment) => Value)(scope);
      case "Identifier":
        return super.evaluate(node, node.value === "namespace" ? findNamespaceScope(scope) : scope);
      case "BinaryExpression":
        return this.#evaluateBinary(node as BinaryNode, scope);
      case "MemberExpression":
        return this.#evaluateMember(node, scope);
      case "CallExpression":
        return this.#evaluateCall(node, scope);
      case "ObjectLiteral": {
        const pairs = [...(node.value as Map<Node, Node>)];
        return buildDict(pairs.map(([key, value]) => [this.evaluate(key, scope), this.evaluate(value, scope)]));
      }
      default:
        return super.evaluate(node, scope);
    }
  }

  /** The bodies of `set` and `filter` blocks have a scope of their own. */
  override evaluateBlock(nodes: Node[], scope: Environment): Value {
    return super.evaluateBlock(nodes, new Environment(scope));
  }

  override applyFilter(value: Value, filter: Node, scope: Environment): Value {
    const name = ((filter.callee as Node | undefined) ?? filter).value as string;
    const args = this.evaluateCallArguments((filter.args as Node[] | undefined) ?? [], scope);
    if (!name.startsWith("is ")) return applyFilter(name, value, args);
    return bool(applyTest(name.slice(name.lastIndexOf(" ") + 1), value, args[0]) !== name.startsWith("is not "));
  }

  override renderBlock(nodes: Node[], scope: Environment): string {
    let text = "";
    for (const node of nodes) {
      if (node.type === "Break" || node.type === "Continue") this.#jump = node.type;
      else text += STATEMENTS.has(node.type) ? super.renderBlock([node], scope) : toText(this.evaluate(node, scope));
      if (this.#jump) break;
    }
    return text;
  }

  override renderFor(node: Node, outer: Environment): string {
    const source = node.iterable as Node;
    const isFiltered = source.type === "SelectExpression";
    const items = iterate(this.evaluate(isFiltered ? (source.lhs as Node) : source, outer));
    const unpacks = (node.loopvar as Node).type === "TupleLiteral";
    const iterable = callback(() => list(unpacks ? items.map((item) => list(iterate(item))) : items));
    let isBroken = false;
    const iteration = callback((scope) => {
      if (isBroken) return str("");
      checkpoint();
      // A variable that one iteration sets is not seen by the next.
      const text = this.evaluateBlock(node.body as Node[], scope);
      isBroken = this.#jump === "Break";
      this.#jump = undefined;
      return text;
    });
    return super.renderFor(
      { ...node, iterable: isFiltered ? { ...source, lhs: iterable } : iterable, body: [iteration] },
      outer,
    );
  }

  #evaluateBinary(node: BinaryNode, scope: Environment): Value {
    const operator = node.operator.value;
    if (operator === "and" || operator === "or") return super.evaluate(node, scope);
    const [left, right] = [this.evaluate(node.left, scope), this.evaluate(node.right, scope)];
    if (operator === "not in") return bool(!applyTest("in", left, right));
    if (COMPARISONS.includes(operator)) return bool(applyTest(operator, left, right));
    if (operator === "~") return str(toText(left) + toText(right));
    if (!isNumber(left) || !isNumber(right)) return combine(operator, left, right);
    const [a, b] = [Number(left.value), Number(right.value)];
    if (b === 0 && ["/", "//", "%"].includes(operator)) throw new Error("division by zero");
    const number = left.type === "FloatValue" || right.type === "FloatValue" ? float : int;
    // Python's remainder has the sign of the divisor.
    if (operator === "%") return number(a % b !== 0 && a < 0 !== b < 0 ? (a % b) + b : a % b);
    return super.evaluate({ ...node, left: callback(() => number(a)), right: callback(() => number(b)) }, scope);
  }

  #evaluateMember(node: Node, scope: Environment): Value {
    const property = node.property as Node;
    if (property.type === "SliceExpression") return super.evaluate(node, scope);
    const object = this.evaluate(node.object as Node, scope);
    if (property.type === "Identifier" && !node.computed)
      return lookUp(object, str(property.value as string), "method");
    return lookUp(object, this.evaluate(property, scope), "item");
  }

  /** Names what is missing, which the library's message does not. */
  #evaluateCall(node: Node, scope: Environment): Value {
    const callee = node.callee as Node;
    const target = this.evaluate(callee, scope);
    if (target.type !== "FunctionValue")
      throw unsupported(`calling ${((callee.property as Node | undefined) ?? callee).value}`);
    return super.evaluate({ ...node, callee: callback(() => target) }, scope);
  }
}

/** Renders a parsed template as transformers' sandboxed Jinja does. `variables` is JSON data. */
export function renderTemplate(program: Node, variables: Record<string, unknown>): string {
  const scope = new Environment();
  const define = (name: string, value: Value) => scope.variables.set(name, value as never);
  for (const [name, builtin] of Object.entries(GLOBAL_FUNCTIONS)) define(name, bindBuiltin(name, builtin, undefined));
  for (const [name, data] of Object.entries({ ...variables, ...CONSTANTS })) define(name, wrap(data));
  return toText(new PythonInterpreter().evaluate(program, scope));
}
