import type { RequestUpdate } from "./result.ts";
import type { Update } from "./types.ts";

/** Updates that wait to be taken, by index and oldest first. Those of a prompt merge, so a slow reader costs bounded memory. */
export class Mailbox extends Map<number, Update> {
  add(index: number, { result, ...produced }: RequestUpdate): void {
    let update = this.get(index);
    if (update) {
      update.text += produced.text;
      update.tokenIds.push(...produced.tokenIds);
      update.logprobs?.push(...(produced.logprobs ?? []));
    } else {
      update = { index, ...produced };
      this.set(index, update);
    }
    if (result) update.result = { index, ...result };
  }
}
