// One tag's images, a page at a time, answered by key or click.

import { addressOf, ask, count, find, share, showBadge, showProblem, writtenCount } from "./common.js";
import { showProgress } from "./progress.js";
import { failed, flush, isUnsaved, save, saves, unsaved } from "./saving.js";

const QUESTIONS = {
  missing: "These lack the tag, and score highest. Do they show it?",
  suspect: "The other images speak against these labels. Do they show the tag?",
  uncertain: "These score nearest to the threshold. Do they show the tag?",
  answered: "Your answers, the latest first. Answer again to change one.",
  library: "The whole library, unranked. Answer yes on images that show the tag.",
  audit: "These were drawn at random. Answers count up to the first that you leave open. Do they show the tag?",
  written: "The tag was written into these captions. Do they show it? After a no, the next write withdraws it.",
};
const WORDS = { 1: "yes", 0: "no", skip: "skip", null: "no answer" };
const KEYED_ANSWERS = { y: "1", n: "0", s: "skip", x: null };
const GLANCE_MILLISECONDS = 500; // Nobody has seen a page sooner.
const grid = find("#grid");
const large = find("#large");
const search = find("#find input");
const look = find("#look");

let page = null; // What the server sent, with `asked`, the request, and `before`, the page that Back leads to.
let wanted = null; // The arguments of a load that has not succeeded yet.
let at = 0; // The image that the keys act on.
let seen = false; // Whether the page's images have been on the screen for a moment.
let undoable = [];

const isBusy = () => grid.ariaBusy === "true";
const hashes = (shown) => shown.images.map((image) => image.hash);

export async function showTag(tag, view) {
  if (page?.tag.name !== tag) {
    page = null;
    undoable = [];
    search.value = "";
    grid.replaceChildren();
  }
  await load({ tag, view, without: [], search: search.value.trim() }, null);
}

/** Bring the page up to date, and keep its images. Resolves to whether it is so now. */
export async function refreshTag() {
  if (isBusy() || unsaved()) return false;
  if (wanted) return load(...wanted);
  if (!page) return false;
  const [old, savesBefore] = [page, saves];
  const now = await ask("page", { ...old.asked, only: hashes(old) });
  if (page !== old || saves !== savesBefore || isBusy()) return false;
  const isSame = String(hashes(now)) === String(hashes(old));
  Object.assign(page, now);
  if (isSame) showState();
  else showImages(at);
  return true;
}

/** Show the next images of a view, or `only` those of an earlier page. Resolves to whether they are shown. */
async function load(asked, before, only = [], focused = 0) {
  const request = (wanted = [asked, before, only, focused]);
  grid.ariaBusy = "true";
  try {
    if (!(await flush()) && page) {
      if (!unsaved()) stay(); // An answer from elsewhere needs a look. A failed save only delays the load.
      return false;
    }
    const loaded = await ask("page", { ...asked, only });
    if (request !== wanted) return false;
    page = { ...loaded, asked: { ...asked, view: loaded.view }, before };
    stay();
    scrollTo(0, 0);
    showImages(focused);
    return true;
  } catch (error) {
    if (request === wanted) showProblem("page", error.message);
    return false;
  } finally {
    if (!wanted || request === wanted) grid.ariaBusy = "false";
  }
}

/** Settle on the page that is shown, so that no delayed load replaces it under somebody's keys. */
function stay() {
  wanted = null;
  showProblem("page", "");
  if (!find("#tag").hidden) history.replaceState(null, "", addressOf(page.tag.name, page.view));
}

function showImages(focused) {
  const cards = page.images.map((_, number) => card(number));
  grid.replaceChildren(...cards);
  if (!cards.length) large.close();
  seen = false;
  showState();
  moveTo(focused);
  const loading = cards.map((shown) => find("img", shown).decode());
  Promise.allSettled(loading).then(() => setTimeout(() => {
    if (grid.firstChild !== cards[0]) return;
    seen = true;
    showAnswers();
  }, GLANCE_MILLISECONDS));
}

function showState() {
  const { tag, view, counts, images } = page;
  document.title = `${tag.name} · Review`;
  find("#tag h1 bdi").textContent = tag.name;
  showBadge(find("#tag h1 .badge"), tag.state);
  for (const link of document.querySelectorAll("[data-view]")) {
    link.href = addressOf(tag.name, link.dataset.view);
    link.ariaCurrent = link.dataset.view === view ? "page" : null;
    find("b", link).textContent = link.dataset.view in counts ? count(counts[link.dataset.view]) : "";
  }
  find('[data-view="written"]').hidden = !writtenCount(tag);
  find("#find").hidden = view !== "library";
  find("#question").textContent = images.length ? QUESTIONS[view] : whyEmpty();
  find('[data-view="audit"]').hidden = !page.head;
  find("#draw").hidden = !page.audit?.unanswered || page.audit.unscored > 0 || counts.audit > 0;
  look.hidden = !page.head || view === "audit";
  showProgress(page);
  showAnswers();
}

function whyEmpty() {
  if (page.audit?.unscored) return `A fair draw must wait until the head has scored ${count(page.audit.unscored)} more images.`;
  if (page.audit?.unanswered) return `The head tags ${count(page.audit.unanswered)} unanswered images that lack the label. A random sample of them measures it.`;
  if (page.audit) return "The head tags no image whose label may be missing, so there is nothing to ask.";
  if (page.ranked || ["answered", "library", "written"].includes(page.view)) return "There is nothing more here.";
  if (page.preparing) return `Reading ${count(page.preparing)} of the tag's examples. The ranking follows in a moment.`;
  if (!page.tag.positives) return "The ranking needs examples. Answer yes on a few images in the library.";
  return "The ranking needs more of the library to be cached.";
}

function card(number) {
  const made = find("#image").content.firstElementChild.cloneNode(true);
  made.dataset.image = page.images[number].hash;
  made.dataset.number = number;
  const img = find("img", made);
  img.onerror = () => (img.alt = "The file is gone, changed or unreadable, or the server has stopped.");
  img.title = page.images[number].path;
  return made;
}

function showCard(shown) {
  const image = page.images[shown.dataset.number];
  if (!image) return;
  const looks = !look.hidden && look.ariaPressed === "true";
  const head = looks && image.cached ? `?${new URLSearchParams({ tag: page.tag.name, head: page.head })}` : "";
  const source = `images/${large.contains(shown) ? "large" : "small"}/${image.hash}${head}`;
  if (find("img", shown).getAttribute("src") !== source) find("img", shown).src = source;
  const pending = isUnsaved(page.tag.name, image.hash);
  shown.dataset.answer = image.answer ?? "";
  shown.toggleAttribute("data-unsaved", pending);
  shown.ariaLabel = `${image.path}: ${WORDS[image.answer]}`;
  find(".says", shown).textContent = image.written_by ? `written, release ${image.written_by}` : image.source_says;
  find(".mark", shown).textContent = pending ? (failed ? "not saved" : "saving…") : image.answer ? "saved" : "";
  find(".score", shown).textContent = looks && !image.cached ? "not cached" : share(image.probability);
  for (const button of shown.querySelectorAll("[data-label]")) button.ariaPressed = button.dataset.label === image.answer;
}

function showAnswers() {
  find("#saving").textContent = !unsaved() ? "All saved" : failed ? `${unsaved()} not saved` : "Saving…";
  if (!page) return;
  document.querySelectorAll(".image").forEach(showCard);
  find("#rest-no").disabled = find("#rest-yes").disabled = !seen || page.images.every((image) => image.answer);
  find("#undo").disabled = !undoable.length;
  find("#previous").disabled = !page.before;
  find("#next").disabled = !page.images.length;
}

function showSaved({ detail: { tag, now } }) {
  for (const image of page?.tag.name === tag ? page.images : []) {
    if (image.hash in now && !isUnsaved(tag, image.hash)) image.answer = now[image.hash];
  }
}

function moveTo(number) {
  at = Math.max(0, Math.min(number, page.images.length - 1));
  for (const shown of grid.children) shown.tabIndex = shown === grid.children[at] ? 0 : -1;
  if (large.open) {
    find("#enlarged").replaceChildren(card(at));
    find("code", large).textContent = page.images[at].path;
  }
  showAnswers();
  (large.open ? find(".image", large) : grid.children[at])?.focus();
}

function toggleLarge() {
  if (large.open) large.close();
  else if (page.images.length) {
    large.prepend(find("#problem")); // Nothing outside the dialog can be read or clicked.
    large.showModal();
  }
  moveTo(at);
}

function toggleLook() {
  look.ariaPressed = look.ariaPressed !== "true";
  showAnswers();
}

/** Each of `answers` is an image and its new label. A repeated one is sent too, as another tab may have changed it. */
function give(answers) {
  const changes = answers.map(([image, label]) => ({ image: image.hash, label, was: image.answer }));
  for (const [image, label] of answers) image.answer = label;
  if (wanted) stay();
  showProblem("notice", "");
  if (changes.length) save(page.tag.name, page.view, changes);
  return changes.filter(({ label, was }) => label !== was);
}

function answer(images, label) {
  const changes = give(images.map((image) => [image, label]));
  if (changes.length) undoable.push({ page, at, changes });
  showAnswers();
}

function answerTheRest(label) {
  if (!seen) return;
  answer(page.images.filter((image) => !image.answer), label);
  next();
}

async function undo() {
  const last = undoable.at(-1);
  if (!last) return;
  if (last.page.asked.without !== page.asked.without && !(await revisit(last.page, last.at))) return stay();
  undoable.pop();
  // An answer from another tab is not this one's to undo.
  const own = (image) => last.changes.find((change) => change.image === image.hash && change.label === image.answer);
  give(page.images.filter(own).map((image) => [image, own(image).was]));
  moveTo(last.at);
}

async function draw() {
  try {
    await ask("draw", { tag: page.tag.name });
    await load({ ...page.asked, without: [] }, page.images.length ? page : page.before);
  } catch (error) {
    showProblem("notice", error.message);
  }
}

const revisit = (earlier, focused) => load(earlier.asked, earlier.before, hashes(earlier), focused);
const previous = () => page.before && revisit(page.before, 0);
const next = () => page.images.length && load({ ...page.asked, without: [...page.asked.without, ...hashes(page)] }, page);

function onKey(event) {
  const columns = large.open ? 1 : getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const moves = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columns, ArrowDown: columns };
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const onControl = event.target.closest("a, summary, button:not([tabindex='-1'])");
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
    answer(page.images.slice(at, at + 1), KEYED_ANSWERS[key]);
    moveTo(at + 1);
  } else if (key === "u") undo();
  else if (key === "b") previous();
  else if (key === "h") toggleLook();
  else if (/^[1-9]$/.test(key)) find(`[data-view]:nth-child(${key}):not([hidden])`)?.click();
  else if (key === " " && !onControl) toggleLarge();
  else if (key === "Enter" && !onControl) next();
  else return;
  event.preventDefault();
}

function onClick({ target }) {
  const clicked = target.closest(".image");
  if (target === large) toggleLarge();
  if (!clicked) return;
  moveTo(Number(clicked.dataset.number));
  if ("label" in target.dataset) answer([page.images[at]], target.dataset.label || null);
  else if (target.closest(".enlarge")) toggleLarge();
}

const whenReady = (act) => (event) => page && !isBusy() && !find("#tag").hidden && act(event);
// The second half of a double click would land on what the first has brought up.
const once = (act) => whenReady((event) => event.detail < 2 && act(event));

addEventListener("keydown", whenReady((event) => event.target.matches("input") || onKey(event)));
addEventListener("click", once(onClick));
addEventListener("saving", showAnswers);
addEventListener("saved", showSaved);
addEventListener("hashchange", () => large.close());
large.onclose = () => {
  if (large.open) return;
  document.body.prepend(find("#problem"));
  find("#enlarged").replaceChildren();
  if (page) moveTo(at);
};
find("#draw").onclick = once(draw);
look.onclick = whenReady(toggleLook);
find("#rest-no").onclick = once(() => answerTheRest("0"));
find("#rest-yes").onclick = once(() => answerTheRest("1"));
find("#undo").onclick = whenReady(undo);
find("#previous").onclick = whenReady(previous);
find("#next").onclick = once(next);
find("#find").onsubmit = (event) => {
  event.preventDefault();
  showTag(page.tag.name, "library");
};
