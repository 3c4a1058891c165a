"use strict";

// Children that are strings become text nodes, so nothing that a user wrote is ever parsed as markup.
function filled(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(Boolean));
  return node;
}
const html = (name, attributes, ...children) => filled(document.createElement(name), attributes, children);
const svg = (name, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", name), attributes, children);

const WIDTH = 360, HEIGHT = 172, LEFT = 34, RIGHT = 10, TOP = 8, BOTTOM = 30;

// Round values from 0 to at least `most`, in about four steps.
function ticksUpTo(most, leastStep) {
  const rough = Math.max(most / 4, leastStep), power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => power * factor >= rough);
  return Array.from({ length: Math.max(1, Math.ceil(most / step)) + 1 }, (_, at) => +(at * step).toPrecision(6));
}

class Chart {
  constructor(label, xTitle, xTicks, yTicks) {
    this.x = (value) => LEFT + (value / xTicks.at(-1)) * (WIDTH - LEFT - RIGHT);
    this.y = (value) => HEIGHT - BOTTOM - (value / yTicks.at(-1)) * (HEIGHT - TOP - BOTTOM);
    this.node = svg(
      "svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": label },
      yTicks.map((at) => svg("line", { class: "grid", x1: LEFT, x2: WIDTH - RIGHT, y1: this.y(at), y2: this.y(at) })),
      yTicks.map((at) => svg("text", { x: LEFT - 5, y: this.y(at) + 3, "text-anchor": "end" }, String(at))),
      xTicks.map((at) => svg("text", { x: this.x(at), y: HEIGHT - 17, "text-anchor": "middle" }, String(at))),
      svg("text", { x: (LEFT + WIDTH - RIGHT) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, xTitle),
    );
  }

  line(points, colour, { width = 1.3, dashed = false } = {}) {
    const known = points.filter(([, y]) => y !== null);
    if (known.length === 1) this.dot(known[0], colour, 2);
    const drawn = known.map(([x, y]) => `${this.x(x).toFixed(1)},${this.y(y).toFixed(1)}`).join(" ");
    const stroke = { style: `color: ${colour}`, "stroke-width": width, "stroke-dasharray": dashed ? "4 4" : "none" };
    this.node.append(svg("polyline", { points: drawn, ...stroke }));
  }

  dot([x, y], colour, radius) {
    this.node.append(svg("circle", { cx: this.x(x), cy: this.y(y), r: radius, style: `color: ${colour}` }));
  }

  // A vertical line. Returns a function that moves it.
  mark(at) {
    const line = this.node.appendChild(svg("line", { class: "mark", y1: TOP, y2: HEIGHT - BOTTOM }));
    const move = (to) => filled(line, { x1: this.x(to), x2: this.x(to) }, []);
    move(at);
    return move;
  }
}

