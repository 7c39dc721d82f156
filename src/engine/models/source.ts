/** A model's top-level files, in a folder or on the hub. */
export interface Source {
  /** As the user named it. */
  name: string;
  /** Where the files are, or will be once fetched. */
  folder: string;
  has(file: string): Promise<boolean>;
  list(): Promise<string[]>;
  /** Puts files that it `has` into `folder`. */
  fetch(files: readonly string[]): Promise<void>;
}
