// Answers on their way to the disk. They are sent in order, and none counts as saved before the server says so.

import { ask, count, showProblem } from "./common.js";

// Each entry holds a tag, a view, and changes of the form {image, label, was}, where `was` is what the page showed.
const queue = [];
let sending = null;
export let failed = false;
export let saves = 0; // How many have been asked for.
export const unsaved = () => queue.reduce((sum, entry) => sum + entry.changes.length, 0);
export const isUnsaved = (tag, image) => queue.some((entry) => entry.tag === tag && entry.changes.some((change) => change.image === image));

export function save(tag, view, changes) {
  saves += 1;
  queue.push({ tag, view, changes });
  flush();
}

/** Resolves to whether every answer is saved as it was given. */
export function flush() {
  sending ??= send().finally(() => (sending = null));
  dispatchEvent(new Event("saving"));
  return sending;
}

async function send() {
  let overtaken = 0;
  let gone = 0;
  while (queue.length) {
    const { tag, changes } = queue[0];
    try {
      const now = await ask("answers", queue[0]);
      queue.shift();
      gone += changes.filter(({ image }) => !(image in now)).length;
      overtaken += changes.filter(({ image, label }) => image in now && now[image] !== label).length;
      failed = false;
      showProblem("saving", "");
      dispatchEvent(new CustomEvent("saved", { detail: { tag, now } }));
    } catch (error) {
      failed = true;
      showProblem("saving", `not saved: ${error.message}`);
      break;
    } finally {
      dispatchEvent(new Event("saving"));
    }
  }
  const images = (number) => (number === 1 ? "One image" : `${count(number)} images`);
  if (overtaken) showProblem("notice", `${images(overtaken)} got another answer elsewhere, which is shown. Answer again to replace it.`);
  if (gone) showProblem("notice", `${images(gone)} left the library, and could not be answered.`);
  return !queue.length && !overtaken && !gone;
}

/** Leave the unsaved answers in the browser, for the next page with the same table. */
export function leave(table) {
  if (queue.length) localStorage.setItem(table, JSON.stringify([...left(table), ...queue.splice(0)]));
}

/** Save what a closed page has left. */
export function takeOver(table) {
  for (const { tag, view, changes } of left(table)) save(tag, view, changes);
  localStorage.removeItem(table);
}

const left = (table) => JSON.parse(localStorage.getItem(table) ?? "[]");

addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
