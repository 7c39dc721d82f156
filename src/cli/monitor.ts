import type { Monitor } from "../bench/run/monitor.ts";
import { interruptible } from "./interrupt.ts";
import { log } from "./log.ts";
import { withProgress } from "./progress-display.ts";

/** Gives `work` a monitor that writes to the terminal, and that Ctrl-C interrupts. */
export function withMonitor<T>(work: (monitor: Monitor) => Promise<T>): Promise<T> {
  const warned = new Set<string>();
  let interrupt: AbortSignal | undefined;
  return withProgress((display) =>
    work({
      ...log,
      warnOnce(message) {
        if (!warned.has(message)) log.warn(message);
        warned.add(message);
      },
      onProgress: display.update,
      beginWait: (label) => display.begin(label),
      catchInterrupt: () => (interrupt ??= interruptible()),
      wasInterrupted: () => interrupt?.aborted ?? false,
    }),
  );
}
