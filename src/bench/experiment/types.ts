// An experiment file, with its matrices written out.

/** What the reader must know of a flag. The command line's own definitions supply it. */
export interface FlagInfo {
  /** The same for a flag and for its `no-` form. */
  name: string;
  /** `list` is one value with commas in it. `repeated` may be given several times. */
  kind: "switch" | "value" | "list" | "repeated" | "json";
  /** Says why the flag would refuse these values, if it would. */
  check(values: string[]): string | undefined;
}

export interface FlagTable {
  find(key: string): FlagInfo | undefined;
  /** Why `key` is not a flag that a file can set. `others` are the keys of its place that are not flags. */
  explainUnknown(key: string, others: string[]): string;
  /** A sentence that names the closest of `names`, with a space before it, or else "". */
  suggest(name: string, names: string[]): string;
}

/** One flag, as an entry sets it. */
export interface Setting {
  key: string;
  flag: FlagInfo;
  line: number;
  /** With the environment filled in. A switch has "true" or "false". */
  values: string[];
}

export interface ServerCommand {
  command: string[];
  /** As written, with only the matrix filled in. */
  shown: string[];
  env: Record<string, string>;
  /** `port`, `health` and `start-timeout`. */
  settings: Setting[];
}

/** A server, a workload or a load, for one combination of its matrix. */
export interface Entry {
  label: string;
  line: number;
  settings: Setting[];
  launch?: ServerCommand | undefined;
  /** A server's URL or command, with no value from the environment. */
  shown?: string;
  /** False if it has a mistake, which would only set off more in its runs. */
  isSound: boolean;
}

export interface ExperimentFile {
  title: string | undefined;
  /** The flags at the top of the file, which an entry's own replace. */
  defaults: Setting[];
  servers: Entry[];
  workloads: Entry[];
  loads: Entry[];
}
