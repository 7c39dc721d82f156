/** One report on a wait. Reports of one task share its `label`; the last has `finished`, unless the task fails. */
export interface Progress {
  label: string;
  done: number;
  total: number;
  unit: "bytes" | "steps";
  finished: boolean;
}

export type ProgressListener = (progress: Progress) => void;
