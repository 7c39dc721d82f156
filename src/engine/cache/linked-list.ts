export interface Linked<Item> {
  previous: Item | undefined;
  next: Item | undefined;
}

/** An intrusive doubly linked list: any item is removed in constant time. An item can be in only one list. */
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
