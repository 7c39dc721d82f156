export function grouped(value: number, decimals = 0): string {
  return value.toLocaleString("en-US", { minimumFractionDigits: decimals, maximumFractionDigits: decimals });
}

/** "1 request", "2,027 requests". */
export function counted(count: number, noun: string): string {
  return `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
}

export function percent(share: number): string {
  return `${grouped(100 * share, 1)}%`;
}

export function megabytes(bytes: number): string {
  return `${grouped(bytes / 1e6, 1)} MB`;
}
