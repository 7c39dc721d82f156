const RANKS = { debug: 0, notset: 0, info: 1, warning: 2, warn: 2, error: 3, critical: 3, fatal: 3 };

export type LogLevel = keyof typeof RANKS;
export const LOG_LEVELS = Object.keys(RANKS) as LogLevel[];

let threshold: LogLevel = "info";
/** While progress bars are drawn, lines must go above them. */
let diversion: ((line: string) => void) | undefined;

export function setLogLevel(level: LogLevel): void {
  threshold = level;
}

export function divertLog(write: typeof diversion): void {
  diversion = write;
}

export function logs(level: LogLevel): boolean {
  return RANKS[level] >= RANKS[threshold];
}

function writer(level: LogLevel, prefix: string) {
  return (message: string): void => {
    if (!logs(level)) return;
    // A message may quote a file, whose control characters a terminal would act on.
    const line = `${prefix}${message.replace(/[^\P{Cc}\n\t]|\p{Bidi_Control}/gu, " ")}\n`;
    if (diversion) diversion(line);
    else process.stderr.write(line);
  };
}

export const log = {
  debug: writer("debug", "debug: "),
  info: writer("info", ""),
  warn: writer("warning", "warning: "),
  error: writer("error", "error: "),
};
