// The panel beside the images: how the tag is coming along, and what to do next.

import { addressOf, count, element, find, share, showCoverage } from "./common.js";

const MOST_BARS = 12;
const MOST_RELEASES = 3;
const PIXELS_FOR_A_YES = 2.7;
const VIEW_NAMES = { missing: "Likely missing", library: "the Library view" };
let shownAdvice = null;

export function showProgress(page) {
  showFigures(page);
  showFinds(page.finds.slice(-MOST_BARS));
  showAdvice(page);
  showAudit(page.audit);
  find("#notes").replaceChildren(...page.notes.map((text) => element("li", { className: "warning" }, text)));
  showCoverage(page.coverage, find("#tag .coverage"), page.head ? " by the tag's head" : "");
}

function showFigures({ tag, counts }) {
  const figures = [
    ["Positives", count(tag.positives)],
    ["Answers", count(tag.answers)],
    ["Likely still missing", "missing" in counts ? count(counts.missing) : ""],
    ...writtenFigures(Object.entries(tag.written)),
    ["The head's precision", share(tag.precision)],
    ["The head's recall", share(tag.recall)],
  ];
  showTerms(find("#figures"), figures.filter(([, value]) => value));
}

function showTerms(list, terms) {
  list.replaceChildren(...terms.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
}

function showAudit(audit) {
  find("#audit").hidden = !audit;
  if (!audit) return;
  showTerms(find("#audit dl"), [["Answers that count", count(audit.counted)], ["Of those, yes", count(audit.yes)]]);
  const need = audit.to_settle
    ? `About ${count(audit.to_settle)} more would settle the tag's precision.`
    : "The tag's precision is settled: more answers would move it little.";
  find("#audit p").textContent = audit.unscored ? "" : `${need} The next run puts the answers into its figures.`;
}

function writtenFigures(byRelease) {
  const earlier = byRelease.slice(0, -MOST_RELEASES).reduce((sum, [, images]) => sum + images, 0);
  const latest = byRelease.slice(-MOST_RELEASES).map(([release, images]) => [`Written by release ${release}`, count(images)]);
  return [...latest.reverse(), ["Written earlier", earlier ? count(earlier) : ""]];
}

function showFinds(finds) {
  find("#finds").hidden = !finds.length;
  const chart = find("#finds [role=img]");
  chart.ariaLabel = finds.join(", ");
  const bars = finds.map((yes) => {
    const bar = element("i");
    bar.style.height = `${PIXELS_FOR_A_YES * yes}px`;
    return element("span", {}, String(yes), bar);
  });
  chart.replaceChildren(...bars);
}

function showAdvice({ tag, view, advice }) {
  const lead = find("#lead");
  lead.hidden = !advice?.view || advice.view === view;
  if (!lead.hidden) Object.assign(lead, { href: addressOf(tag.name, advice.view), text: `Go on in ${VIEW_NAMES[advice.view]} →` });
  const card = find("#advice");
  card.hidden = !advice;
  // Showing the same again would undo a selection of the line to copy.
  if (!advice || JSON.stringify([tag.state, advice]) === shownAdvice) return;
  shownAdvice = JSON.stringify([tag.state, advice]);
  card.classList.toggle("enough", advice.enough);
  find("h3", card).textContent = advice.enough ? "Ready to train" : tag.state === "weak" ? "Weak" : "Growing";
  find("p", card).textContent = advice.text;
  Object.assign(find("details", card), { hidden: !advice.addition, open: advice.enough });
  find("summary", card).textContent = advice.enough ? "Add it to the manifest, and run" : "Train it all the same";
  find("details p", card).textContent = advice.addition?.where;
  find("code", card).textContent = advice.addition?.line;
}
