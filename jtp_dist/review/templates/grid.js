// One tag's images, a page at a time, answered by key or click.

import { addressOf, ask, count, find, share, showBadge, showProblem, writtenCount } from "./common.js";
import { showFigures, showProgress } from "./progress.js";
import { failed, flush, isUnsaved, save, unsaved } from "./saving.js";

const QUESTIONS = {
  missing: "These lack the tag, and score highest. Do they show it?",
  suspect: "The other images speak against these labels. Do they show the tag?",
  uncertain: "These score nearest to the threshold. Do they show the tag?",
  answered: "Your answers, the latest first. Answer again to change one.",
  library: "The whole library. Answer yes on images that show the tag.",
  written: "The tag was written into these captions. Do they show it? After a no, the next write withdraws it.",
};
const SCANNED_QUESTIONS = {
  missing: "These lack the tag. The last scan's findings come first, with the head's scores. Do they show it?",
  suspect: "In the last scan, the tag's head spoke against these labels. Do they show the tag?",
};
const WORDS = { 1: "yes", 0: "no", skip: "skip", null: "no answer" };
const KEYED_ANSWERS = { y: "1", n: "0", s: "skip", x: null };
const grid = find("#grid");
const large = find("#large");
const search = find("#find input");

let page = null; // What the server sent, with `without`, the images of the earlier pages, and `before`, the last one.
let at = 0; // The image that the keys act on.
let undoable = [];
let requests = 0;

export async function showTag(tag, view) {
  if (page?.tag.name !== tag) {
    page = null;
    undoable = [];
    search.value = "";
    grid.replaceChildren();
  }
  await load(tag, view, null);
}

/** Ask again for a page that is waiting for its ranking. */
export async function refreshTag() {
  if (page && !page.images.length && !isBusy()) await load(page.tag.name, page.view, page.before);
}

const isBusy = () => grid.ariaBusy === "true";

async function load(tag, view, before) {
  const request = ++requests;
  grid.ariaBusy = "true";
  try {
    if (!(await flush()) && page) return;
    const without = before ? [...before.without, ...before.images.map((image) => image.hash)] : [];
    const loaded = await ask("page", { tag, view, without, search: search.value.trim() });
    if (request !== requests) return;
    for (const image of loaded.images) Object.assign(image, { saved: image.answer, loaded: image.answer });
    if (!failed) showProblem("");
    show({ ...loaded, without, before }, 0);
    scrollTo(0, 0);
  } catch (error) {
    showProblem(error.message, () => load(tag, view, before));
  } finally {
    if (request === requests) grid.ariaBusy = "false";
  }
}

function show(shown, focused) {
  page = shown;
  const { tag, view, counts, images } = page;
  document.title = `${tag.name} · Review`;
  history.replaceState(null, "", addressOf(tag.name, view));
  find("#tag h1 bdi").textContent = tag.name;
  showBadge(find("#tag h1 .badge"), tag.state);
  for (const link of document.querySelectorAll("[data-view]")) {
    link.href = addressOf(tag.name, link.dataset.view);
    link.ariaCurrent = link.dataset.view === view ? "page" : null;
    find("b", link).textContent = link.dataset.view in counts ? count(counts[link.dataset.view]) : "";
  }
  find('[data-view="written"]').hidden = !writtenCount(tag);
  find("#find").hidden = view !== "library";
  find("#question").textContent = images.length ? (page.scanned && SCANNED_QUESTIONS[view]) || QUESTIONS[view] : whyEmpty();
  grid.replaceChildren(...images.map((image, number) => card(image, number, "small")));
  showProgress(page);
  if (!images.length) large.close();
  moveTo(focused);
}

function whyEmpty() {
  if (page.ranked || page.scanned || ["answered", "library", "written"].includes(page.view)) return "There is nothing more here.";
  if (page.preparing) return `Reading ${count(page.preparing)} of the tag's examples. The ranking follows in a moment.`;
  if (!page.tag.positives) return "The ranking needs examples. Answer yes on a few images in the library.";
  return "The ranking needs more of the library to be cached.";
}

function card(image, number, size) {
  const made = find("#image").content.firstElementChild.cloneNode(true);
  made.dataset.image = image.hash;
  made.dataset.number = number;
  const img = find("img", made);
  img.onerror = () => (img.alt = "The file is gone, changed or unreadable.");
  img.src = `images/${size}/${image.hash}`;
  img.title = image.path;
  find(".says", made).textContent = image.written_by ? `written, release ${image.written_by}` : image.source_says;
  find(".score", made).textContent = share(image.probability);
  return made;
}

function showAnswers() {
  find("#saving").textContent = !unsaved() ? "All saved" : failed ? `${unsaved()} not saved` : "Saving…";
  if (!page) return;
  for (const shown of document.querySelectorAll(".image")) {
    const image = page.images[shown.dataset.number];
    if (!image) continue;
    const pending = isUnsaved(image);
    shown.dataset.answer = image.answer ?? "";
    shown.toggleAttribute("data-unsaved", pending);
    shown.ariaLabel = `${image.path}: ${WORDS[image.answer]}`;
    find(".mark", shown).textContent = pending ? (failed ? "not saved" : "saving…") : image.answer ? "saved" : "";
    for (const button of shown.querySelectorAll("[data-label]")) button.ariaPressed = button.dataset.label === image.answer;
  }
  find("#rest-no").disabled = find("#rest-yes").disabled = page.images.every((image) => image.answer);
  showFigures(page);
  find("#undo").disabled = !undoable.length;
  find("#previous").disabled = !page.before;
  find("#next").disabled = !page.images.length;
}

function moveTo(number) {
  at = Math.max(0, Math.min(number, page.images.length - 1));
  for (const shown of grid.children) shown.tabIndex = shown === grid.children[at] ? 0 : -1;
  if (large.open) {
    find("div", large).replaceChildren(card(page.images[at], at, "large"));
    find("code", large).textContent = page.images[at].path;
  }
  (large.open ? find(".image", large) : grid.children[at])?.focus();
  showAnswers();
}

function toggleLarge() {
  if (large.open) large.close();
  else if (page.images.length) large.showModal();
  moveTo(at);
}

function answer(images, label) {
  const changed = images.filter((image) => image && image.answer !== label);
  if (!changed.length) return;
  undoable.push({ page, at, given: label, changes: changed.map((image) => ({ image, label: image.answer })) });
  save(page.tag.name, changed.map((image) => ({ image, label })));
}

function answerTheRest(label) {
  answer(page.images.filter((image) => !image.answer), label);
  next();
}

function undo() {
  const last = undoable.pop();
  if (!last) return;
  if (last.page === page) moveTo(last.at);
  else show(last.page, last.at);
  // An answer from another tab is not this one's to undo.
  save(page.tag.name, last.changes.filter(({ image }) => image.answer === last.given));
}

const next = () => page.images.length && load(page.tag.name, page.view, page);
const previous = () => page.before && show(page.before, 0);

function onKey(event) {
  const columns = large.open ? 1 : getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const onControl = event.target.closest("a, button:not([tabindex='-1'])");
  if (event.ctrlKey || event.metaKey || event.altKey) {
    if (key !== "z" || event.altKey || event.shiftKey) return;
    undo();
  } else if (key in moves) {
    moveTo(page.images[at + moves[key]] ? at + moves[key] : at);
  } else if (event.repeat) {
    // A key that is held down must not answer images that nobody has seen.
  } else if (event.shiftKey && (key === "y" || key === "n")) {
    answerTheRest(KEYED_ANSWERS[key]);
  } else if (key in KEYED_ANSWERS) {
    answer([page.images[at]], KEYED_ANSWERS[key]);
    moveTo(at + 1);
  } else if (key === "u") undo();
  else if (key === "b") previous();
  else if (/^[1-6]$/.test(key)) document.querySelectorAll("[data-view]")[key - 1].click();
  else if (key === " " && !onControl) toggleLarge();
  else if (key === "Enter" && !onControl) next();
  else return;
  event.preventDefault();
}

const whenReady = (act) => (event) => page && !isBusy() && !find("#tag").hidden && act(event);

addEventListener("keydown", whenReady((event) => event.target.matches("input") || onKey(event)));
addEventListener("saving", showAnswers);
addEventListener("click", whenReady(({ target }) => {
  const clicked = target.closest(".image");
  if (target === large) toggleLarge();
  if (!clicked) return;
  const image = page.images[clicked.dataset.number];
  const label = target.dataset.label;
  moveTo(Number(clicked.dataset.number));
  if (label) answer([image], image.answer === label ? null : label);
  else if (target.closest(".enlarge")) toggleLarge();
}));
addEventListener("hashchange", () => large.close());
large.onclose = () => large.open || (find("div", large).replaceChildren(), page && moveTo(at));
find("#rest-no").onclick = whenReady(() => answerTheRest("0"));
find("#rest-yes").onclick = whenReady(() => answerTheRest("1"));
find("#undo").onclick = whenReady(undo);
find("#previous").onclick = whenReady(previous);
find("#next").onclick = whenReady(next);
find("#find").onsubmit = (event) => {
  event.preventDefault();
  load(page.tag.name, "library", null);
};
