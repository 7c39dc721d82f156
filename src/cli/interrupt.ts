import { EXIT } from "./exit.ts";

let pending: AbortController | undefined;

/** Ctrl-C exits at once, unless there is work to save: see `interruptible`. */
export function handleInterrupts(): void {
  const onSignal = () => {
    if (!pending) process.exit(EXIT.interrupted);
    pending.abort();
    // npm passes the terminal's Ctrl-C on, so one key press can arrive twice.
    setTimeout(() => {
      pending = undefined;
    }, 500).unref();
  };
  process.on("SIGINT", onSignal).on("SIGTERM", onSignal);
}

/** From now on Ctrl-C aborts this signal, so that the command can report what finished. A second one exits. */
export function interruptible(): AbortSignal {
  pending = new AbortController();
  return pending.signal;
}
