const stored = (id) => JSON.parse(document.getElementById(id).textContent);
const fixed = (value, digits = 2) => (value === null ? "–" : value.toFixed(digits).replace(/^-(?=[0.]+$)/, ""));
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
const note = (...words) => html("p", { class: "note" }, html("small", {}, words));
const listed = (rows) =>
  html("dl", {}, rows.filter(([, value]) => value).flatMap(([name, value]) => [html("dt", {}, name), html("dd", {}, value)]));

const ACCENT = "var(--accent)", SECOND = "var(--second)", OTHER_COLOURS = 5;
let thumbnails;  // By image hash, or null if thumbnails are off.

function measuredImages(tag) {
  if (tag.measured_on === "test") return "test images";
  if (tag.measured.positive <= tag.validation.positive) return "validation images";
  return `${tag.validation.positive ? "validation images and " : ""}left-out training images`;
}

function metricsCard(tag) {
  const ranged = (name) => [`${fixed(tag[name])} `, html("small", {}, tag[`${name}_interval`]?.map((end) => fixed(end)).join("–"))];
  const images = (side) => tag[side].positive + tag[side].negative > 0 && `${tag[side].positive} + ${tag[side].negative}`;
  const rows = [
    ["Precision", ranged("precision")],
    ["Recall", ranged("recall")],
    ["Share of its images labelled", tag.labelled_share !== null && ranged("labelled_share")],
    ["Share of the library", percent(tag.prevalence)],
    ["False-positive rate", percent(tag.false_positive_rate)],
    ["Average precision", fixed(tag.average_precision, 3)],
    ["CTI", fixed(tag.cti, 3)],
    ["Threshold", String(tag.threshold)],
    ["The clients' threshold", tag.client_threshold !== tag.threshold && String(tag.client_threshold ?? "none")],
    ["Training, positive + negative", images("train")],
    ["Validation", images("validation")],
    ["Test", images("test")],
    ["Chosen epoch", tag.steps > 0 && String(tag.epoch)],
    ["Steps in all", tag.steps > 0 && String(tag.steps)],
  ];
  const { positive, negative } = tag.measured;
  const basis = {
    labels: "The figures rest on the labels as they are, so an absent label counts as a no.",
    estimate: "The figures allow for missing labels by an estimate. An audit in jtp-dist review settles the precision.",
    audit: `The figures rest on an audit: ${tag.audited} ${tag.audited === 1 ? "answer" : "answers"} about images that were drawn at random.`,
  }[tag.basis];
  return card(
    "In the library", "with 95% intervals",
    listed(rows),
    basis && note(basis),
    note(
      `Measured on ${positive} + ${negative} ${measuredImages(tag)}.`,
      !tag.conclusive && " That is too few to tell.",
      tag.measured_on !== "test" && " They also chose the head and its threshold, which flatters the figures.",
    ),
  );
}

// The candidates that took steps, each with its loss at the epoch that it keeps.
function lossCurves(tag, nameOf) {
  const chosen = tag.candidates[tag.chosen], stepped = tag.candidates.filter(({ history }) => history.length);
  if (!stepped.length) return [];
  const lossesOf = (candidate) => candidate.history.map(([, loss]) => loss);
  const training = chosen.history.map(([epoch, , loss]) => [epoch, loss]);
  // A diverging candidate leaves the top, so that it does not flatten the others.
  const highest = Math.max(...stepped.flatMap(lossesOf), ...training.map(([, loss]) => loss));
  const top = Math.min(highest, Math.max(1, ...lossesOf(chosen)));
  const last = Math.max(1, ...stepped.map(({ history }) => history.at(-1)[0]));
  const chart = new Chart("Loss by epoch", "epoch", ticksUpTo(last, 1), ticksUpTo(top, 0.001));
  const keys = stepped.map((candidate, number) => {
    const colour = candidate === chosen ? ACCENT : `var(--other-${number % OTHER_COLOURS})`;
    if (candidate !== chosen) chart.line(candidate.history, colour);
    return key(colour, nameOf(candidate), `${fixed(candidate.kept[1], 3)} at epoch ${candidate.kept[0]}`, { chosen: candidate === chosen });
  });
  if (chosen.history.length) {
    chart.line(training, ACCENT, { dashed: true });
    chart.line(chosen.history, ACCENT, { width: 2.4 });
    chart.dot(chosen.kept, ACCENT, 4.5);
    keys.push(key(ACCENT, "the chosen one's training loss", "", { dashed: true }));
  }
  return [chart.node, html("ul", { class: "legend" }, keys)];
}

function trainingCard(tag) {
  const nameOf = (candidate) => candidate.name + (candidate === tag.candidates[tag.chosen] ? " (chosen)" : "");
  const curves = lossCurves(tag, nameOf), solved = tag.candidates.filter((candidate) => candidate.solved_loss !== null);
  return card(
    "Training", curves.length ? "validation loss by epoch" : "no candidate took steps",
    curves,
    solved.length > 0 && [
      note("Left-out loss in the library, after the final solve", curves.length ? ". It is on another scale than the curves:" : ":"),
      listed(solved.map((candidate) => [nameOf(candidate), fixed(candidate.solved_loss, 4)])),
    ],
  );
}

function historyCard({ history, heads }) {
  const row = (role, cells) => html("div", { role: "row" }, cells.map((cell) => html("span", { role }, cell)));
  const rows = history.map((head) => [String(head.release), ...[head.precision, head.recall, head.average_precision, head.cti].map((value) => fixed(value))]);
  return card(
    "Over its releases", "in the library, as measured when each head came",
    html(
      "div", { class: "history", role: "table" },
      row("columnheader", ["Release", "Precision", "Recall", "AP", "CTI"]),
      rows.reverse().map((cells) => row("cell", cells)),
    ),
    heads > history.length && note(`The last ${history.length} of ${heads} heads. jtp-dist history lists the others.`),
  );
}

function thresholdsCard(tag) {
  const { positive, negative } = tag.library, quarters = [0, 0.25, 0.5, 0.75, 1], step = tag.threshold_step;
  const share = (hits, wrong) => (hits + wrong > 0 ? hits / (hits + wrong) : null);
  const curves = [
    ["precision", ACCENT, (tp, fp) => share(tp, fp)],
    ["recall", SECOND, (tp) => tp / positive],
  ];
  const chart = new Chart("Precision and recall by threshold", "threshold", quarters, quarters);
  for (const [, colour, value] of curves) {
    const points = tag.tp.map((tp, at) => [(at + 1) * step, value(tp, tag.fp[at])]);
    chart.line(points, colour, { width: 2 });
  }
  const start = Math.round(tag.threshold / step), move = chart.mark(tag.threshold);
  const slider = html("input", { type: "range", min: 1, max: tag.tp.length, value: start, "aria-label": "Threshold" });
  const legend = html("ul", { class: "legend" }), counts = html("small", {});
  slider.oninput = () => {
    const threshold = slider.value * step, tp = tag.tp[slider.value - 1], fp = tag.fp[slider.value - 1];
    move(threshold);
    legend.replaceChildren(...curves.map(([name, colour, value]) => key(colour, name, fixed(value(tp, fp)))));
    counts.textContent = `At ${threshold.toFixed(4).replace(/0{1,2}$/, "")} it tags ${tp} of ${positive} positives and ${fp} of ${negative} negatives in the library, by estimate.`;
  };
  slider.oninput();
  return card(
    "Thresholds", tag.extension ? "as in validation.csv" : "as expected in the library",
    chart.node, slider, legend, counts,
    tag.measured_on === "test" && note("These curves are from the images that chose the threshold, so they can differ from the figures on test images."),
  );
}

function mistakesCard(title, labelled, { count, of, worst }, illustrated) {
  if (thumbnails === undefined) thumbnails = stored("thumbnails");
  const path = html("code", { class: "path" });
  const tiles = worst.map((mistake) => {
    const name = mistake.path.split("/").at(-1) || mistake.image, thumbnail = thumbnails?.[mistake.image];
    const action = html("small", { class: "copy", "aria-live": "polite" }, "Copy path");
    const tile = html(
      "button", { title: mistake.path },
      thumbnail && html("img", { src: `data:image/webp;base64,${thumbnail}`, alt: name }),
      illustrated && !thumbnail && html("div", { class: "absent" }, "gone or changed"),
      html("b", {}, fixed(mistake.probability, 3)),
      html("span", { class: "faint" }, name),
      action,
    );
    tile.onclick = () => {
      path.textContent = mistake.path;
      getSelection().selectAllChildren(path);
      // Unlike navigator.clipboard, this also works in a report that is served over plain HTTP.
      action.textContent = document.execCommand("copy") ? "Copied" : "Selected below";
    };
    tile.onblur = () => (action.textContent = "Copy path");
    return tile;
  });
  const aside = `${count} of ${of} ${labelled}` + (count > worst.length ? `, the worst ${worst.length} shown` : "");
  return card(title, aside, count > 0 && html("div", { class: "gallery" }, tiles), count > 0 && path);
}

// Which release the head is from, why it is the one served, and what waits.
function origin(tag) {
  const from = tag.head_release && `The head is from release ${tag.head_release}${tag.head_reason ? ` (${tag.head_reason})` : ""}.`;
  const changes = tag.waiting === 1 ? "1 change to its positives waits" : `${tag.waiting} changes to its positives wait`;
  return [from, tag.waiting > 0 && `${changes} for retrain_after.`].filter(Boolean).join(" ");
}

function panel(number) {
  const tag = stored(`details-${number}`), hasHead = "candidates" in tag;
  const stays = tag.extension ? " The earlier head stays served, and is shown below." : "";
  const kind = ["failed", "weak"].includes(tag.status) ? tag.status : "held";
  const title = { failed: "Failed", weak: "Weak, and not served", held: "Held" }[kind];
  const notes = [
    origin(tag) && html("li", { class: "origin" }, origin(tag)),
    tag.adjusted && html("li", { class: "adjusted" }, `Not trained again: ${tag.adjusted}.`),
    tag.problem && html("li", { class: kind }, `${title}: ${tag.problem.replace(/\.$/, "")}.${stays}`),
    ...tag.warnings.map((warning) => html("li", { class: "warning" }, warning)),
  ].filter(Boolean);
  return html(
    "div", { class: "panel" },
    notes.length > 0 && html("ul", { class: "notes" }, notes),
    hasHead && [
      html("div", { class: "columns" }, metricsCard(tag), trainingCard(tag), thresholdsCard(tag)),
      html("small", {}, `The counts under Thresholds are estimates for the whole library. Those below are of the ${measuredImages(tag)} alone, by their labels, which may be wrong or missing.`),
      html(
        "div", { class: "columns" },
        mistakesCard(tag.labelled_share === null ? "Tagged wrongly" : "Tagged without the label", "negatives", tag.mistakes[0], tag.illustrated),
        mistakesCard("Missed", "positives", tag.mistakes[1], tag.illustrated),
      ),
      historyCard(tag),
      tag.extension && html("small", {}, html("code", {}, tag.extension)),
    ],
  );
}
