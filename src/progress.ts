/** A progress report. All reports of a task have the same `label`. The last has `finished`, unless the task fails. */
export interface Progress {
  label: string;
  done: number;
  total: number;
  unit: "bytes" | "steps";
  finished: boolean;
}

export type ProgressListener = (progress: Progress) => void;
