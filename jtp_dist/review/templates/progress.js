// The panel beside the pictures: how the tag is coming along, and what to do next.

import { count, element, find, share, showCoverage } from "./common.js";

const MOST_BARS = 12;
const BAR_PIXELS = 54;

export function showProgress({ tag, counts, finds, advice, coverage }) {
  const figures = [
    ["Positives", count(tag.positives)],
    ["Answers", count(tag.answers)],
    ["Likely still missing", "missing" in counts ? count(counts.missing) : ""],
    ["Published precision", share(tag.precision)],
    ["Published recall", share(tag.recall)],
  ].filter(([, value]) => value);
  find("#figures").replaceChildren(...figures.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  showFinds(finds.slice(-MOST_BARS));
  showAdvice(advice);
  showCoverage(coverage);
}

function showFinds(finds) {
  find("#finds").hidden = !finds.length;
  const chart = find("#finds [role=img]");
  chart.ariaLabel = finds.map(([yes, all]) => `${yes} of ${all}`).join(", ");
  const bars = finds.map(([yes, all]) => {
    const bar = element("i");
    bar.style.height = `${(BAR_PIXELS * yes) / all}px`;
    return element("span", { title: `${yes} of ${all}` }, String(yes), bar);
  });
  chart.replaceChildren(...bars);
}

function showAdvice(advice) {
  const card = find("#advice");
  card.hidden = !advice;
  if (!advice) return;
  card.classList.toggle("enough", advice.enough);
  card.replaceChildren(element("h3", {}, advice.enough ? "Ready to train" : "Growing"), element("p", {}, advice.text));
  for (const [key, entries] of Object.entries(advice.additions)) {
    card.append(element("p", {}, `Add to the manifest, under “${key}”:`));
    card.append(element("code", {}, entries.map((entry) => `- ${entry}`).join("\n")));
  }
  if (Object.keys(advice.additions).length) card.append(element("p", {}, "The next run then publishes its head."));
}
