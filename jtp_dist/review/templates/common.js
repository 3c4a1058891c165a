// What both screens use. Users' text only ever enters the page as text nodes.

const problems = { saving: "", page: "", server: "", notice: "" };

export const find = (selector, within = document) => within.querySelector(selector);
export const count = (number) => number.toLocaleString("en");
export const share = (number) => (number === null ? "" : number.toFixed(2));
export const writtenCount = (tag) => Object.values(tag.written).reduce((sum, number) => sum + number, 0);

export function element(name, properties, ...children) {
  const made = Object.assign(document.createElement(name), properties);
  made.append(...children);
  return made;
}

export const addressOf = (tag, view) => `#${new URLSearchParams(view ? { tag, view } : { tag })}`;

export async function ask(what, body) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  let response, answer;
  try {
    response = await fetch(`api/${what}`, post);
    answer = await response.json();
  } catch {
    throw new Error("the server does not answer. Start review again on this port and open its new address, and this page carries on.");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Show a problem of one kind above the page, or take it away. The first kind that has one is shown. */
export function showProblem(kind, text) {
  problems[kind] = text;
  const [shownKind, shown] = Object.entries(problems).find(([, own]) => own) ?? ["", ""];
  const banner = find("#problem");
  const sentence = shown.charAt(0).toUpperCase() + shown.slice(1);
  if (find("span", banner).textContent !== sentence) find("span", banner).textContent = sentence;
  banner.hidden = !shown;
  find("button", banner).hidden = shownKind === "notice";
}

export function showBadge(badge, state) {
  badge.className = `badge ${["no head", "weak"].includes(state) ? "warning" : state}`;
  badge.textContent = state;
  return badge;
}

export function showCoverage({ total, ranked, waiting, uncached, problem }, note, by = "") {
  note.replaceChildren(`${count(ranked)} of ${count(total)} images are ranked${by}. `);
  if (problem) note.append(element("span", { className: "down" }, `No more can be added for now: ${problem} `));
  else if (waiting) note.append(`${count(waiting)} more are being added. `);
  if (uncached) {
    const code = (text) => element("code", {}, text);
    note.append(`To cache the other ${count(uncached)}, start review with `, code("--extract"), ", or run ");
    note.append(code("jtp-dist scan"), " where there is a GPU.");
  }
}
