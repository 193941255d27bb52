// The form of an unanswered pair stays in localStorage, so it survives a reload or a skip.

const MAX_DRAFT_COUNT = 100;

export class Drafts {
  #key;

  constructor(name) {
    this.#key = `drafts ${name}`;
  }

  /** The ids of the pairs whose draft no skip has stored, most recently edited first. */
  get ids() {
    return this.#readEntries().filter(([, form]) => !form.isStored).map(([id]) => id);
  }

  getForm(pairId) {
    return new Map(this.#readEntries()).get(pairId);
  }

  /** Stores `form`, or deletes the pair's draft if `form` is undefined. */
  setForm(pairId, form) {
    const entries = this.#readEntries().filter(([id]) => id !== pairId);
    if (form) entries.unshift([pairId, form]);
    localStorage[this.#key] = JSON.stringify(entries.slice(0, MAX_DRAFT_COUNT));
  }

  #readEntries() {
    return JSON.parse(localStorage[this.#key] ?? "[]");
  }
}
