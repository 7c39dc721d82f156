import type { Engine, Subject } from "../engines/engine.ts";
import type { Table } from "../table.ts";

export interface Setup {
  subject: Subject;
  dataset: string;
  numPrompts: number;
  rounds: number;
  /** Whether to run peers at all. */
  peer: boolean;
  /** Ours first. */
  engines(subject?: Subject): Promise<Engine[]>;
}

export type Section = (setup: Setup) => Promise<Table>;

export const namesOf = (engines: Engine[]) => engines.map(({ name }) => name);
