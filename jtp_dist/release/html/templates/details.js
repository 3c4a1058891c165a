const stored = (id) => JSON.parse(document.getElementById(id).textContent);
const fixed = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits));
const percent = (share) => `${+(100 * share).toPrecision(2)}%`;
const card = (title, aside, ...content) =>
  html("div", { class: "card" }, html("h3", {}, title, html("span", {}, aside)), ...content);
const key = (colour, name, value, { dashed = false, chosen = false } = {}) =>
  html(
    "li", { class: chosen ? "chosen" : "" },
    html("i", { class: dashed ? "dashed" : "", style: `color: ${colour}` }),
    html("span", {}, name),
    value && html("span", {}, value),
  );

const ACCENT = "var(--accent)", SECOND = "var(--second)", OTHER_COLOURS = 5;
let pictures;  // By image hash, or null if thumbnails are off.

function metricsCard(tag) {
  const ranged = (name) => [`${fixed(tag[name])} `, html("small", {}, tag[`${name}_interval`].map((end) => fixed(end)).join("–"))];
  const images = (side) => tag[side].positive + tag[side].negative > 0 && `${tag[side].positive} + ${tag[side].negative}`;
  const rows = [
    ["Precision", ranged("precision")],
    ["Recall", ranged("recall")],
    ["Share of the library", percent(tag.prevalence)],
    ["False-positive rate", percent(tag.false_positive_rate)],
    ["Average precision", fixed(tag.average_precision, 3)],
    ["CTI", fixed(tag.cti, 3)],
    ["Threshold", String(tag.threshold)],
    ["The clients' threshold", tag.client_threshold !== tag.threshold && String(tag.client_threshold ?? "none")],
    ["Training, positive + negative", images("train")],
    ["Validation", images("validation")],
    ["Test", images("test")],
    ["Chosen epoch", String(tag.epoch)],
    ["Steps in all", String(tag.steps)],
  ];
  const { positive, negative } = tag.measured;
  const basis = tag.measured_on === "test" ? "test images" : positive > tag.validation.positive ? "validation images and left-out training images" : "validation images";
  return card(
    "In the library", "with 95% intervals",
    html("dl", {}, rows.filter(([, value]) => value).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)])),
    html("p", {}, html("small", {}, `Measured on ${positive} + ${negative} ${basis}.${tag.conclusive ? "" : " That is too few to tell."}`)),
  );
}

function trainingCard(tag) {
  const chosen = tag.candidates[tag.chosen], epochs = tag.candidates.flatMap((candidate) => candidate.history);
  const losses = [...epochs.map(([, loss]) => loss), ...chosen.history.map(([, , trainLoss]) => trainLoss)];
  // A diverging candidate leaves the top, so that it does not flatten the others.
  const top = Math.min(Math.max(...losses), Math.max(1, ...chosen.history.map(([, loss]) => loss)));
  const chart = new Chart("Loss by epoch", "epoch", ticksUpTo(Math.max(1, ...epochs.map(([epoch]) => epoch)), 1), ticksUpTo(top, 0.001));
  const keys = tag.candidates.map((candidate, number) => {
    const colour = candidate === chosen ? ACCENT : `var(--other-${number % OTHER_COLOURS})`;
    if (candidate !== chosen) chart.line(candidate.history, colour);
    const lowest = candidate.history.length ? Math.min(...candidate.history.map(([, loss]) => loss)) : null;
    const best = candidate.solved_loss ?? lowest;
    return key(colour, candidate.name + (candidate === chosen ? " (chosen)" : ""), fixed(best, 3), { chosen: candidate === chosen });
  });
  chart.line(chosen.history.map(([epoch, , trainLoss]) => [epoch, trainLoss]), ACCENT, { dashed: true });
  chart.line(chosen.history, ACCENT, { width: 2.4 });
  chart.dot(chosen.history.find(([epoch]) => epoch === tag.epoch), ACCENT, 4.5);
  keys.push(key(ACCENT, "the chosen one's training loss", "", { dashed: true }));
  return card("Training", "validation loss by epoch, and each candidate's final loss", chart.node, html("ul", { class: "legend" }, keys));
}

function thresholdsCard(tag) {
  const { positive, negative } = tag.library, quarters = [0, 0.25, 0.5, 0.75, 1], steps = tag.tp.length + 1;
  const share = (hits, wrong) => (hits + wrong > 0 ? hits / (hits + wrong) : null);
  const curves = [
    ["precision", ACCENT, (tp, fp) => share(tp, fp)],
    ["recall", SECOND, (tp) => tp / positive],
  ];
  const chart = new Chart("Precision and recall by threshold", "threshold", quarters, quarters);
  for (const [, colour, value] of curves) {
    const points = tag.tp.map((tp, at) => [(at + 1) / steps, value(tp, tag.fp[at])]);
    chart.line(points, colour, { width: 2 });
  }
  const start = Math.round(tag.threshold * steps), move = chart.mark(tag.threshold);
  const slider = html("input", { type: "range", min: 1, max: steps - 1, value: start, "aria-label": "Threshold" });
  const legend = html("ul", { class: "legend" }), counts = html("small", {});
  slider.oninput = () => {
    const threshold = slider.value / steps, tp = tag.tp[slider.value - 1], fp = tag.fp[slider.value - 1];
    move(threshold);
    legend.replaceChildren(...curves.map(([name, colour, value]) => key(colour, name, fixed(value(tp, fp)))));
    counts.textContent = `At ${fixed(threshold)} it tags ${Math.round(tp)} of ${positive} positives and ${Math.round(fp)} of ${negative} negatives.`;
  };
  slider.oninput();
  return card("Thresholds", "as expected in the library", chart.node, slider, legend, counts);
}

function mistakesCard(title, labelled, { count, of, worst }) {
  if (pictures === undefined) pictures = stored("pictures");
  const path = html("code", { class: "path" });
  const tiles = worst.map((mistake) => {
    const name = mistake.path.split("/").at(-1) || mistake.image, picture = pictures?.[mistake.image];
    const tile = html(
      "button", { title: mistake.path },
      picture && html("img", { src: `data:image/webp;base64,${picture}`, alt: name }),
      pictures && !picture && html("div", { class: "absent" }, "gone or changed"),
      html("b", {}, fixed(mistake.probability, 3)),
      html("span", { class: "faint" }, name),
    );
    tile.onclick = () => {
      path.textContent = mistake.path;
      getSelection().selectAllChildren(path);
    };
    return tile;
  });
  const aside = `${count} of ${of} held-out ${labelled}` + (count > worst.length ? `, the worst ${worst.length} shown` : "");
  return card(title, aside, count > 0 && html("div", { class: "gallery" }, tiles), count > 0 && path);
}

function panel(number) {
  const tag = stored(`details-${number}`), served = "candidates" in tag;
  const stays = served ? ". The earlier head stays published, and is shown below." : "";
  const notes = [
    tag.reason && html("li", { class: tag.status }, `${tag.status === "held" ? "Held back" : "Failed"}: ${tag.reason.replace(/\.$/, "")}${stays}`),
    ...tag.warnings.map((warning) => html("li", { class: "warning" }, warning)),
  ].filter(Boolean);
  return html(
    "div", { class: "panel" },
    notes.length > 0 && html("ul", { class: "notes" }, notes),
    served && [
      html("div", { class: "columns" }, metricsCard(tag), trainingCard(tag), thresholdsCard(tag)),
      html(
        "div", { class: "columns" },
        mistakesCard("Tagged wrongly", "negatives", tag.mistakes[0]),
        mistakesCard("Missed", "positives", tag.mistakes[1]),
      ),
      html("small", {}, html("code", {}, tag.extension), tag.why && ` · why: ${tag.why}`),
    ],
  );
}

