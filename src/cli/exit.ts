export const EXIT = { done: 0, failed: 1, badInput: 2, inconclusive: 3, interrupted: 130 } as const;

/** Adapts a command that returns its exit status to commander's `action`. */
export function exitingWith<Args extends unknown[]>(run: (...args: Args) => Promise<number>) {
  return async (...args: Args): Promise<void> => {
    const status = await run(...args);
    if (status !== EXIT.done) process.exitCode = status;
  };
}
