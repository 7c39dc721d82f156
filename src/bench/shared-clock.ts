/** Each thread's `performance.now()` has its own zero. Adding this offset gives a time that all threads agree on. */
export const TO_SHARED_MS = offsetMs();

/** The thread may be held up between its readings of the two clocks, which can only lower the difference. */
function offsetMs(): number {
  return Math.max(...Array.from({ length: 5 }, () => Number(process.hrtime.bigint()) / 1e6 - performance.now()));
}
