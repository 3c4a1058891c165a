// The address says which screen shows, so that a reload or a second tab comes back to it.

import { ask, find, showCoverage, showProblem } from "./common.js";
import { refreshTag, showTag } from "./grid.js";
import { showHome } from "./home.js";
import { failed, flush } from "./saving.js";

const POLL_MILLISECONDS = 2000;

async function route() {
  const address = new URLSearchParams(location.hash.slice(1));
  const tag = address.get("tag");
  find("#home").hidden = tag !== null;
  find("#tag").hidden = tag === null;
  if (!failed) showProblem("");
  if (tag !== null) return showTag(tag, address.get("view"));
  document.title = "Review · jtp_dist";
  try {
    await flush();
    await showHome();
  } catch (error) {
    if (!failed) showProblem(error.message, route);
  }
}

/** Follow the images that become rankable while the page is open. */
async function poll(ranked) {
  // Whatever the user does next will report a server that has stopped.
  const status = document.hidden ? null : await ask("status").catch(() => null);
  if (status) showCoverage(status.coverage);
  if (status && status.coverage.ranked !== ranked && !find("#tag").hidden) await refreshTag();
  setTimeout(poll, POLL_MILLISECONDS, status ? status.coverage.ranked : ranked);
}

addEventListener("hashchange", route);
await route();
setTimeout(poll, POLL_MILLISECONDS);
