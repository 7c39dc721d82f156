export interface Task {
  dueMs: number;
  /** It leads to a first token, so it goes before other tasks that are due. */
  urgent: boolean;
  run(): void;
}

/** A binary heap, earliest first. */
export class TaskQueue {
  readonly #tasks: Task[] = [];

  get nextDueMs(): number {
    return this.#tasks[0]?.dueMs ?? Number.POSITIVE_INFINITY;
  }

  add(task: Task): void {
    const tasks = this.#tasks;
    let at = tasks.length;
    while (at > 0) {
      const above = (at - 1) >> 1;
      const parent = tasks[above] as Task;
      if (parent.dueMs <= task.dueMs) break;
      tasks[at] = parent;
      at = above;
    }
    tasks[at] = task;
  }

  /** It must not be empty. */
  take(): Task {
    const tasks = this.#tasks;
    const first = tasks[0] as Task;
    const last = tasks.pop() as Task;
    if (tasks.length === 0) return first;
    let at = 0;
    for (let below = 1; below < tasks.length; below = 2 * at + 1) {
      if (below + 1 < tasks.length && (tasks[below + 1] as Task).dueMs < (tasks[below] as Task).dueMs) below++;
      const child = tasks[below] as Task;
      if (last.dueMs <= child.dueMs) break;
      tasks[at] = child;
      at = below;
    }
    tasks[at] = last;
    return first;
  }

  clear(): void {
    this.#tasks.length = 0;
  }
}
