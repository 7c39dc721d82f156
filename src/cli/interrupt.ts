import { EXIT } from "./exit.ts";

/** npm passes a signal on to its child, which may have had its own copy, so one key press can arrive twice. */
const ECHO_MS: Partial<Record<NodeJS.Signals, number>> = { SIGINT: 500, SIGTERM: 50 };

/** One for each signal to come. */
const pending: AbortController[] = [];
let echoEndsMs = 0;

/** Ctrl-C exits at once, unless there is work to save: see `interruptible`. */
export function handleInterrupts(): void {
  const onSignal = (signal: NodeJS.Signals) => {
    if (performance.now() < echoEndsMs) return;
    (pending.shift() ?? process.exit(EXIT.interrupted)).abort();
    echoEndsMs = performance.now() + (ECHO_MS[signal] ?? 0);
  };
  process.on("SIGINT", onSignal).on("SIGTERM", onSignal);
}

/** From now on Ctrl-C aborts this signal, so that the command can report what finished. A second one exits. */
export function interruptible(): AbortSignal {
  pending.length = 0;
  return nextInterrupt();
}

/** Puts off that exit by one more Ctrl-C, which aborts this signal. */
export function nextInterrupt(): AbortSignal {
  const controller = new AbortController();
  pending.push(controller);
  return controller.signal;
}
