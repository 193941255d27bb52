// Answers stay in localStorage until the server confirms them, so they survive a lost connection or a reload.

import { requestJson } from "./api.js";

const RETRY_DELAY_MS = 1500;
// The server's limit on the `holding` field.
const MAX_HELD_IDS = 100;

export class Outbox {
  #keyPrefix;
  #handlers;
  #isSending = false;
  #isSendRequested = false;
  #lastSequenceNumber = 0;
  #extraFields = {};

  /**
   * `handlers.getLoadedIds()` returns the ids of the page's unanswered pairs.
   * `handlers.getDraftedIds()` returns the ids of the pairs to lease first.
   * `handlers.onResponse(response)` or `handlers.onError(error, isRejected)` is called after each request.
   */
  constructor(name, handlers) {
    this.#keyPrefix = `outbox ${name}\n`;
    this.#handlers = handlers;
  }

  get answers() {
    return this.#listKeys().map((key) => JSON.parse(localStorage[key]));
  }

  addAnswer(answer) {
    // Each answer has its own key, which sorts by time, so two tabs never overwrite each other's answers.
    this.#lastSequenceNumber = Math.max(Date.now(), this.#lastSequenceNumber + 1);
    localStorage[`${this.#keyPrefix}${this.#lastSequenceNumber} ${answer.submission}`] = JSON.stringify(answer);
    this.syncWithServer();
  }

  /** Sends the stored answers in order, one per request. With none stored, it sends one request for more pairs. */
  async syncWithServer(extraFields = {}) {
    this.#isSendRequested = true;
    Object.assign(this.#extraFields, extraFields);
    if (this.#isSending) return;
    this.#isSending = true;
    while (this.#isSendRequested || this.#listKeys().length) {
      this.#isSendRequested = false;
      const [key] = this.#listKeys();
      const [answer, ...laterAnswers] = this.answers;
      try {
        const heldIds = [...this.#handlers.getLoadedIds(), ...laterAnswers.map(({ id }) => id)];
        const drafted = this.#handlers.getDraftedIds();
        const body = { answer, holding: heldIds.slice(0, MAX_HELD_IDS), drafted, ...this.#extraFields };
        this.#extraFields = {};
        const response = await requestJson("exchange", { body });
        if (key) localStorage.removeItem(key);
        this.#handlers.onResponse(response);
      } catch (error) {
        // Retrying a rejected answer would fail again and block all later answers.
        const isRejected = key && [413, 422].includes(error.status);
        if (isRejected) localStorage.removeItem(key);
        this.#handlers.onError(error, isRejected);
        this.#isSendRequested = true;
        await new Promise((resolve) => setTimeout(resolve, RETRY_DELAY_MS));
      }
    }
    this.#isSending = false;
  }

  #listKeys() {
    return Object.keys(localStorage).filter((key) => key.startsWith(this.#keyPrefix)).sort();
  }
}
