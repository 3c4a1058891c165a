// What both screens use. Users' text only ever enters the page as text nodes.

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
    throw new Error("the server does not answer. If it has stopped, start it again and open its new address.");
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Show a problem above the page, with a button if it can be tried again. No text takes it away. */
export function showProblem(text, retry) {
  const banner = find("#problem");
  banner.hidden = !text;
  find("span", banner).textContent = text ? text[0].toUpperCase() + text.slice(1) : "";
  Object.assign(find("button", banner), { hidden: !retry, onclick: retry });
}

export function showBadge(badge, state) {
  badge.className = `badge ${state === "no head" ? "warning" : state}`;
  badge.textContent = state;
  return badge;
}

export function showCoverage({ total, ranked, waiting, uncached, problem }) {
  for (const note of document.querySelectorAll(".coverage")) {
    note.replaceChildren(`${count(ranked)} of ${count(total)} images are ranked. `);
    if (problem) note.append(element("span", { className: "down" }, `No more can be added for now: ${problem} `));
    else if (waiting) note.append(`${count(waiting)} more are being added. `);
    if (uncached) {
      const code = (text) => element("code", {}, text);
      note.append(`To cache the other ${count(uncached)}, start review with `, code("--extract"), ", or run ");
      note.append(code("jtp-dist scan"), " where there is a GPU.");
    }
  }
}
