// The entry point of a thread that compiles grammars.
import { parentPort, workerData } from "node:worker_threads";
import { InputError, messageOf } from "../../errors.ts";
import { type CompiledGrammar, type CompileJob, FormatCompiler } from "./grammar/compile.ts";

/** `problem` is a clause that says what is wrong with the format. */
export type CompilerReply = { grammar: CompiledGrammar } | { problem: string };

const compiler = new FormatCompiler(workerData);

parentPort?.on("message", (job: CompileJob) => {
  let reply: CompilerReply;
  try {
    reply = { grammar: compiler.compile(job) };
  } catch (error) {
    // Anything else is a stack or a memory limit, in JavaScript or in XGrammar.
    reply = { problem: error instanceof InputError ? error.message : `it is too complex (${messageOf(error)})` };
  }
  parentPort?.postMessage(reply);
});
