// Two kinds of plot, as SVG elements that fill a given width.

import { duration, isExtreme } from "./words.js";

const HEIGHT = 170;
const MARGIN = { right: 18, top: 8, bottom: 20 };
const DIGIT_WIDTH = 7;
const FLAT = 1e-6; // of a value, within which it differs only by the rounding of a float32

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

// With as many digits as tell a tick from the next.
function label(tick, step, largest) {
  const exponent = (value) => Math.floor(Math.log10(value) + 1e-9);
  if (tick === 0) return "0";
  if (!isExtreme(largest)) return tick.toFixed(Math.max(-exponent(step), 0));
  return tick.toExponential(Math.max(exponent(Math.abs(tick)) - exponent(step), 0));
}

// Picks a few round values to mark, and gives each value's place from 0 to 1.
function scale(values, format, leastStep = 0) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= Math.abs(high) * FLAT) {
    const pad = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - pad, high + pad];
  }
  const rough = Math.max(high / 5 - low / 5, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: 6 }, (_, i) => (first + i) * step).filter((t) => t <= high);
  const largest = Math.max(-low, high);
  return {
    part: (value) => (value / 2 - low / 2) / (high / 2 - low / 2),
    ticks: ticks.map((tick) => [tick, format(tick, step, largest)]),
  };
}

function frame(width, title, across, up) {
  const left = 10 + DIGIT_WIDTH * Math.max(2, ...up.ticks.map(([, text]) => text.length));
  const [right, bottom] = [width - MARGIN.right, HEIGHT - MARGIN.bottom];
  const x = (value) => left + across.part(value) * (right - left);
  const y = (value) => bottom + up.part(value) * (MARGIN.top - bottom);
  const svg = shape("svg", { width, height: HEIGHT, role: "img", "aria-label": title });
  for (const [tick, text] of up.ticks) {
    svg.append(
      shape("line", { class: "grid", x1: left, x2: right, y1: y(tick), y2: y(tick) }),
      shape("text", { class: "up", x: left - 6, y: y(tick) + 4, "text-anchor": "end" }, text),
    );
  }
  let free = 0; // from where a label would not touch the one before
  for (const [tick, text] of across.ticks) {
    const half = (DIGIT_WIDTH * text.length) / 2;
    if (x(tick) - half < free || x(tick) + half > width) continue;
    free = x(tick) + half + DIGIT_WIDTH;
    svg.append(shape("text", { class: "across", x: x(tick), y: HEIGHT - 4, "text-anchor": "middle" }, text));
  }
  return { svg, x, y };
}

// `gaps` are where the value was NaN or infinite, each as its first and last place.
export function seriesPlot(width, title, points, gaps) {
  const [places, values] = [points.map(([place]) => place), points.map(([, value]) => value)];
  const up = points.length ? scale(values, label) : { ticks: [] };
  const { svg, x, y } = frame(width, title, scale([...places, ...gaps.flat()], label), up);
  const height = HEIGHT - MARGIN.bottom - MARGIN.top;
  for (const [from, to] of gaps) {
    const box = { class: "gap", x: x(from) - 1, width: x(to) - x(from) + 2, y: MARGIN.top, height };
    svg.append(shape("rect", box, shape("title", {}, "NaN or infinite")));
  }
  if (!points.length) return svg;
  const path = points.map(([place, value]) => `${x(place)},${y(value)}`).join(" ");
  svg.append(
    shape("polyline", { class: "line", points: path }),
    shape("circle", { class: "dot", cx: x(places.at(-1)), cy: y(values.at(-1)), r: 3 }),
  );
  return svg;
}

export function roundsPlot(width, rounds) {
  const [first, last] = [rounds[0].number - 0.5, rounds.at(-1).number + 0.5];
  const xs = [first, Math.max(last, first + 20)];
  const ys = [0, ...rounds.map((round) => round.wait_s + round.transfer_s)];
  const { svg, x, y } = frame(width, "Time of each round", scale(xs, String, 1), scale(ys, duration));
  const bar = (round, kind, from, to) => {
    const [left, right] = [x(round.number - 0.4), x(round.number + 0.4)];
    const height = Math.max(y(from) - y(to), 1);
    return shape("rect", { class: kind, x: left, width: right - left, y: y(from) - height, height });
  };
  for (const round of rounds) {
    const { op, ranks, attempts, wait_s, transfer_s } = round;
    const tip = `Round ${round.number}: ${op} on ${ranks} ranks, ${duration(wait_s)} waiting and `
      + `${duration(transfer_s)} in transfer`;
    svg.append(shape("g", {},
      shape("title", {}, tip),
      bar(round, "wait", transfer_s, transfer_s + wait_s),
      bar(round, attempts > 1 ? "retried" : "transfer", 0, transfer_s),
    ));
  }
  return svg;
}
