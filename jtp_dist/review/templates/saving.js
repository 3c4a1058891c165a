// Answers on their way to the disk. They are sent in order, and none counts as saved before the server says so.

import { ask, showProblem } from "./common.js";

// Each entry holds a tag, and changes of the form {picture, label}. A picture's `saved` is what the disk has.
const queue = [];
let sending = null;
export let failed = false;
export const unsaved = () => queue.reduce((sum, entry) => sum + entry.changes.length, 0);
export const isUnsaved = (picture) => queue.some((entry) => entry.changes.some((change) => change.picture === picture));

export function save(tag, changes) {
  queue.push({ tag, changes });
  for (const { picture, label } of changes) picture.answer = label;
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
  while (queue.length) {
    const { tag, changes } = queue[0];
    const asked = changes.map(({ picture, label }) => ({ image: picture.image, label, was: picture.saved }));
    try {
      const now = await ask("answers", { tag, changes: asked });
      queue.shift();
      for (const { picture, label } of changes) {
        picture.saved = now[picture.image];
        overtaken += picture.saved !== label;
        if (!isUnsaved(picture)) picture.answer = picture.saved;
      }
      if (failed) showProblem("");
      failed = false;
    } catch (error) {
      failed = true;
      showProblem(`not saved: ${error.message}`, flush);
      return false;
    } finally {
      dispatchEvent(new Event("saving"));
    }
  }
  if (overtaken) {
    const which = overtaken === 1 ? "One picture was" : `${overtaken} pictures were`;
    showProblem(`${which} answered elsewhere meanwhile, and that answer is shown. Answer again to replace it.`);
  }
  return !overtaken;
}

addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
