/** Bad usage or input. The message names the cause and the fix; commands print it alone and exit with 2. */
export class InputError extends Error {
  override readonly name = "InputError";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
