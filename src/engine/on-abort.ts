const watchers = new WeakMap<AbortSignal, Set<() => void>>();

function runCallbacks(this: AbortSignal): void {
  for (const callback of watchers.get(this) ?? []) callback();
}

/**
 * Calls `callback` when the signal fires, or at once if it has fired. Returns a function that unsubscribes. All
 * callbacks of a signal share one listener, because Node warns of a leak above ten listeners.
 */
export function onAbort(signal: AbortSignal, callback: () => void): () => void {
  const callbacks = watchers.get(signal) ?? new Set();
  watchers.set(signal, callbacks);
  if (callbacks.size === 0) signal.addEventListener("abort", runCallbacks);
  callbacks.add(callback);
  if (signal.aborted) callback();
  return () => {
    callbacks.delete(callback);
    if (callbacks.size === 0) signal.removeEventListener("abort", runCallbacks);
  };
}
