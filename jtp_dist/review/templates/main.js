// The address says which screen shows, so that a reload or a second tab comes back to it.

import { ask, find, showProblem } from "./common.js";
import { refreshTag, showTag } from "./grid.js";
import { showHome } from "./home.js";
import { flush, leave, takeOver, unsaved } from "./saving.js";

const POLL_MILLISECONDS = 1000;
// A server that starts again has a new token. The first page that is opened with it tells the others.
const otherPages = new BroadcastChannel("review");
const address = () => new URLSearchParams(location.hash.slice(1));
let table = null; // The path of the table of corrections.
let seen = null; // The status that the screen is known to show.

async function route() {
  const tag = address().get("tag");
  find("#home").hidden = tag !== null;
  find("#tag").hidden = tag === null;
  showProblem("notice", "");
  showProblem("page", "");
  seen = null;
  if (tag !== null) return showTag(tag, address().get("view"));
  document.title = "Review · jtp_dist";
  await catchUp();
}

/** Save what has failed, and follow the answers, the runs, the manifest and the ranking while the page is open. */
async function catchUp() {
  if (unsaved()) await flush();
  const tag = address().get("tag");
  try {
    const status = await ask(`status?${new URLSearchParams(tag ? { tag } : {})}`);
    showProblem("server", status.problem);
    if (!table) otherPages.postMessage({ table: status.table, path: location.pathname });
    table = status.table;
    takeOver(table);
    if (JSON.stringify(status) === seen) return;
    if (tag === null) await showHome(status);
    if (tag === null || (await refreshTag())) seen = JSON.stringify(status);
  } catch (error) {
    seen = null;
    showProblem("server", error.message);
  }
}

async function poll() {
  if (!document.hidden || unsaved() || !table) await catchUp();
  setTimeout(poll, POLL_MILLISECONDS);
}

otherPages.onmessage = ({ data }) => {
  if (data.table !== table) return;
  history.replaceState(null, "", data.path + location.hash);
  catchUp();
};
find("#problem button").onclick = () => {
  seen = null;
  catchUp();
};
addEventListener("pagehide", () => leave(table));
addEventListener("hashchange", route);
await route();
poll();
