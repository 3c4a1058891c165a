// The panel beside the images: how the tag is coming along, and what to do next.

import { count, element, find, share, showCoverage } from "./common.js";

const MOST_BARS = 12;
const MOST_RELEASES = 3;
const PIXELS_FOR_A_YES = 2.7;

export function showProgress({ finds, advice, coverage }) {
  showFinds(finds.slice(-MOST_BARS));
  showAdvice(advice);
  showCoverage(coverage);
}

/** The counts are the server's, with what has been saved on this page since. */
export function showFigures({ tag, counts, images }) {
  const gained = (holds) => images.reduce((sum, own) => sum + holds(own, own.saved) - holds(own, own.loaded), 0);
  const positives = gained((image, answer) => (answer ? answer === "1" : image.source_says === "tagged"));
  const answers = count(tag.answers + gained((_, answer) => answer !== null));
  find("[data-view=answered] b").textContent = answers;
  const figures = [
    ["Positives", count(tag.positives + positives)],
    ["Answers", answers],
    ["Likely still missing", "missing" in counts ? count(counts.missing) : ""],
    ...writtenFigures(Object.entries(tag.written)),
    ["Published precision", share(tag.precision)],
    ["Published recall", share(tag.recall)],
  ].filter(([, value]) => value);
  find("#figures").replaceChildren(...figures.flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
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
