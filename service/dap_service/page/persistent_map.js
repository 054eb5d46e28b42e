// A Map that is saved in IndexedDB, so that it survives reloads, and that all tabs of this browser share.

import { showMessage } from "./actions.js";

const OBJECT_STORE = "entries";

const waitForRequest = (request) => new Promise((resolve, reject) => {
  request.onsuccess = request.oncomplete = () => resolve(request.result);
  request.onerror = request.onabort = () => reject(request.error);
});

export class PersistentMap extends Map {
  #database;
  #channel;
  #unsavedCount = 0;

  /** Called after another tab changed the map. */
  onRemoteChange = () => {};

  static async open(name) {
    const map = new PersistentMap();
    await map.#load(`dap ${location.pathname} ${name}`);  // one origin can proxy several services
    return map;
  }

  async #load(name) {
    this.#channel = new BroadcastChannel(name);
    this.#channel.onmessage = ({ data }) => {
      this.#apply(data);
      this.onRemoteChange();
    };
    addEventListener("beforeunload", (event) => this.#unsavedCount && event.preventDefault());
    try {
      const request = indexedDB.open(name);
      request.onupgradeneeded = () => request.result.createObjectStore(OBJECT_STORE);
      this.#database = await waitForRequest(request);
      const store = this.#database.transaction(OBJECT_STORE).objectStore(OBJECT_STORE);
      const [keys, values] = await Promise.all([store.getAllKeys(), store.getAll()].map(waitForRequest));
      keys.forEach((key, index) => this.set(key, values[index]));
    } catch {
      // The browser has storage turned off. The map still works in memory, and `update` tells the user.
    }
  }

  /** Apply [key, value] pairs at once, and save them in the background. A null value deletes its key. */
  async update(changes) {
    this.#apply(changes);
    this.#unsavedCount++;
    try {
      this.#channel.postMessage(changes);
      const transaction = this.#database.transaction(OBJECT_STORE, "readwrite");
      const store = transaction.objectStore(OBJECT_STORE);
      for (const [key, value] of changes) value === null ? store.delete(key) : store.put(value, key);
      await waitForRequest(transaction);
      this.#unsavedCount--;
    } catch {
      showMessage("The browser cannot store these files. You can train on them, but a reload will lose them.", true);
    }
  }

  #apply(changes) {
    for (const [key, value] of changes) value === null ? this.delete(key) : this.set(key, value);
  }
}
