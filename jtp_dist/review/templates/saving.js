// Answers on their way to the disk. They are sent in order, and none counts as saved before the server says so.

import { ask, showProblem } from "./common.js";

// Each entry holds a tag, and changes of the form {image, label}. An image's `saved` is what the disk has.
const queue = [];
let sending = null;
export let failed = false;
export const unsaved = () => queue.reduce((sum, entry) => sum + entry.changes.length, 0);
export const isUnsaved = (image) => queue.some((entry) => entry.changes.some((change) => change.image === image));

export function save(tag, changes) {
  queue.push({ tag, changes });
  for (const { image, label } of changes) image.answer = label;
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
    const asked = changes.map(({ image, label }) => ({ image: image.hash, label, was: image.saved }));
    try {
      const now = await ask("answers", { tag, changes: asked });
      queue.shift();
      for (const { image, label } of changes) {
        image.saved = now[image.hash];
        overtaken += image.saved !== label;
        if (!isUnsaved(image)) image.answer = image.saved;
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
    const which = overtaken === 1 ? "One image was" : `${overtaken} images were`;
    showProblem(`${which} answered elsewhere meanwhile, and that answer is shown. Answer again to replace it.`);
  }
  return !overtaken;
}

addEventListener("beforeunload", (event) => queue.length && event.preventDefault());
