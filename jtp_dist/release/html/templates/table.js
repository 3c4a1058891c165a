const table = document.getElementById("tags"), body = table.tBodies[0], headers = [...table.tHead.rows[0].cells];
const search = document.getElementById("search"), filters = [...document.querySelectorAll("#filters button")];
const more = document.getElementById("more"), rowsAtOnce = Number(more.dataset.rows);
const rows = [...body.rows, ...(body.querySelector("template")?.content.children ?? [])];
const opened = new Map();  // From a tag's row to that of its details.
let sorted = rows, limit = rowsAtOnce;  // Only the first `limit` rows that pass the filters are in the document.
const nameOf = (row) => row.firstElementChild.textContent;
// A querySelector on each of 10,000 rows takes Chromium ten seconds.
const warningsOf = (row) => row.lastElementChild.lastElementChild?.textContent ?? "";
// Tags are written with underscores, and typed with either.
const loosely = (text) => text.toLowerCase().replaceAll("_", " ");
const texts = rows.map((row) => loosely(`${nameOf(row)}\n${warningsOf(row)}`));
// A cell that spans hidden columns would give them room again.
const shownColumns = () => headers.filter((header) => header.offsetParent).length;

function toggle(row) {
  const open = !opened.has(row);
  if (open) {
    const cell = html("td", { colspan: shownColumns() }, panel(row.dataset.number));
    opened.set(row, html("tr", { class: "details" }, cell));
    row.after(opened.get(row));
  } else {
    opened.get(row).remove();
    opened.delete(row);
  }
  row.classList.toggle("open", open);
  row.querySelector("button").setAttribute("aria-expanded", open);
}

function matching() {
  const wanted = loosely(search.value.trim()), kind = filters.find((button) => button.ariaPressed === "true").dataset.filter;
  return sorted.filter((row) => texts[row.dataset.number].includes(wanted) && row.dataset.kinds.includes(kind));
}

function show(most) {
  const found = matching(), counted = (number) => number.toLocaleString("en");
  limit = most;
  body.replaceChildren();  // At once: taking rows out of a laid-out table one by one is slow.
  body.append(...found.slice(0, limit).flatMap((row) => (opened.has(row) ? [row, opened.get(row)] : [row])));
  document.getElementById("count").textContent = found.length < rows.length ? `${counted(found.length)} of ${counted(rows.length)} tags` : "";
  more.hidden = found.length <= limit;
  more.textContent = `Show more: ${counted(found.length - limit)} are left`;
}

// The first click puts the worst first. Tags without a figure come last either way.
function sortBy(header) {
  const column = header.cellIndex, first = header.classList.contains("warnings") ? "descending" : "ascending";
  const direction = header.getAttribute("aria-sort") !== first ? first : first === "ascending" ? "descending" : "ascending";
  const sign = direction === "ascending" ? 1 : -1, names = new Intl.Collator(undefined, { numeric: true });
  const keyed = rows.map((row) => ({ row, value: column ? row.cells[column].dataset.value : nameOf(row) }));
  const known = keyed.filter(({ value }) => value !== undefined), unknown = keyed.filter(({ value }) => value === undefined);
  known.sort((a, b) => sign * (column ? a.value - b.value : names.compare(a.value, b.value)));
  for (const other of headers) other.removeAttribute("aria-sort");
  header.setAttribute("aria-sort", direction);
  sorted = [...known, ...unknown].map(({ row }) => row);
  show(rowsAtOnce);
}

function openLinkedTag() {
  const name = new URLSearchParams(location.hash.slice(1).replaceAll("+", "%2B")).get("tag");
  const row = rows.find((row) => nameOf(row) === name);
  if (!row) return;
  if (!matching().includes(row)) {
    search.value = "";
    filters[0].click();
  }
  if (!body.contains(row)) {  // Too far down the list, so it is found by its name.
    search.value = name;
    show(Math.max(rowsAtOnce, matching().indexOf(row) + 1));
  }
  if (!opened.has(row)) toggle(row);
  if (row.getBoundingClientRect().bottom > innerHeight - 200 || row.getBoundingClientRect().top < 0) row.scrollIntoView();
}

body.onclick = ({ target }) => {
  const row = target.closest("[data-number]");
  if (!row) return;
  toggle(row);
  history.replaceState(null, "", opened.has(row) ? `#tag=${encodeURIComponent(nameOf(row))}` : "#");
};
for (const header of headers) header.onclick = () => sortBy(header);
for (const button of filters) {
  button.onclick = () => {
    for (const other of filters) other.setAttribute("aria-pressed", other === button);
    show(rowsAtOnce);
  };
}
search.oninput = () => show(rowsAtOnce);
more.onclick = () => {
  const first = matching()[limit];
  show(limit + rowsAtOnce);
  first.querySelector("button").focus();  // This button moves far down, or goes.
};
show(rowsAtOnce);
addEventListener("resize", () => opened.forEach((details) => (details.cells[0].colSpan = shownColumns())));
addEventListener("hashchange", openLinkedTag);
addEventListener("DOMContentLoaded", openLinkedTag);

