export interface Linked<Item> {
  previous: Item | undefined;
  next: Item | undefined;
}

/** A queue whose items carry their own links, so that any one leaves in constant time. An item is in one list at most. */
export class LinkedList<Item extends Linked<Item>> {
  first: Item | undefined;
  last: Item | undefined;
  size = 0;

  append(item: Item): void {
    this.#insert(item, this.last, undefined);
  }

  prepend(item: Item): void {
    this.#insert(item, undefined, this.first);
  }

  remove(item: Item): void {
    if (item.previous) item.previous.next = item.next;
    else this.first = item.next;
    if (item.next) item.next.previous = item.previous;
    else this.last = item.previous;
    item.previous = undefined;
    item.next = undefined;
    this.size--;
  }

  #insert(item: Item, previous: Item | undefined, next: Item | undefined): void {
    item.previous = previous;
    item.next = next;
    if (previous) previous.next = item;
    else this.first = item;
    if (next) next.previous = item;
    else this.last = item;
    this.size++;
  }
}
