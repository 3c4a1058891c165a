// The list of tags, and the form that starts a new one.

import { addressOf, ask, count, element, find, share, showBadge, showCoverage, showProblem, writtenCount } from "./common.js";

const MOST_ROWS = 300;
let tags = [];
let version = null; // Of `tags`, which are slow to count if there are thousands.

export async function showHome(status) {
  if (status.version !== version) [tags, version] = [await ask("tags"), status.version];
  find("#table").textContent = status.table;
  find("#warnings").replaceChildren(...status.warnings.map((text) => element("li", { className: "warning" }, text)));
  showCoverage(status.coverage, find("#home .coverage"));
  showTags();
}

function showTags() {
  const wanted = find("#filter").value.trim().toLowerCase().replaceAll(" ", "_");
  const matching = tags.filter((tag) => tag.name.toLowerCase().includes(wanted));
  const shown = matching.slice(0, MOST_ROWS);
  find("#shown").textContent = `${count(shown.length)} of ${count(tags.length)}`;
  find("#overview tbody").replaceChildren(...shown.map(row));
}

function row(tag) {
  const link = element("a", { href: addressOf(tag.name) }, tag.name);
  const cell = (className, content) => element("td", { className }, content);
  return element(
    "tr",
    { onclick: (event) => event.target === link || link.click() },
    element("th", { className: "words", scope: "row" }, link),
    cell("words", showBadge(element("span"), tag.state)),
    cell("", count(tag.positives)),
    cell("extra", tag.answers ? count(tag.answers) : ""),
    cell("extra", writtenCount(tag) ? count(writtenCount(tag)) : ""),
    cell("extra", share(tag.precision)),
    cell("extra", share(tag.recall)),
    cell("words extra faint", tag.why),
  );
}

find("#filter").oninput = showTags;
find("#start").onsubmit = async (event) => {
  event.preventDefault();
  const form = event.target;
  const button = find("button", form);
  button.disabled = true;
  try {
    const { tag, broken } = await ask("start", { tag: form.tag.value, folder: form.folder.value.trim() });
    form.reset();
    history.pushState(null, "", addressOf(tag));
    dispatchEvent(new Event("hashchange"));
    if (broken.length) showProblem("notice", `these examples cannot be read, and do not count: ${broken.join(", ")}`);
  } catch (error) {
    showProblem("notice", error.message);
  }
  button.disabled = false;
};
