// Two kinds of plot, as SVG elements that fill a given width.

const HEIGHT = 170;
const MARGIN = { left: 50, right: 14, top: 8, bottom: 20 };

export function number(value) {
  const size = Math.abs(value);
  const isExtreme = size !== 0 && (size < 1e-3 || size >= 1e6);
  return isExtreme ? value.toExponential(1) : String(Number(value.toPrecision(4)));
}

export function duration(seconds) {
  return seconds < 1 ? `${Number((seconds * 1e3).toPrecision(2))} ms` : `${seconds.toFixed(1)} s`;
}

function shape(name, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  node.append(...children);
  return node;
}

// Maps values to pixels, and picks a few round ones to mark.
function scale(values, from, to, leastStep = 0) {
  let [low, high] = [Math.min(...values), Math.max(...values)];
  if (high - low <= Math.abs(high) * 1e-9) {
    const pad = Math.abs(high) / 10 || 1;
    [low, high] = [low && low - pad, high + pad];
  }
  const rough = Math.max(high / 5 - low / 5, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const first = Math.ceil(low / step);
  const ticks = Array.from({ length: 6 }, (_, i) => (first + i) * step).filter((t) => t <= high);
  const at = (value) => from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);
  return { at, ticks };
}

function frame(width, title, xs, ys, formatX, formatY, leastStepX) {
  const right = width - MARGIN.right;
  const x = scale(xs, MARGIN.left, right, leastStepX);
  const y = scale(ys, HEIGHT - MARGIN.bottom, MARGIN.top);
  const svg = shape("svg", { width, height: HEIGHT, role: "img", "aria-label": title });
  for (const tick of y.ticks) {
    const at = y.at(tick);
    svg.append(
      shape("line", { class: "grid", x1: MARGIN.left, x2: right, y1: at, y2: at }),
      shape("text", { x: MARGIN.left - 6, y: at + 4, "text-anchor": "end" }, formatY(tick)),
    );
  }
  for (const tick of x.ticks) {
    const place = { x: x.at(tick), y: HEIGHT - 4, "text-anchor": "middle" };
    svg.append(shape("text", place, formatX(tick)));
  }
  return { svg, x: x.at, y: y.at };
}

export function seriesPlot(width, name, points) {
  const [epochs, values] = [points.map(([epoch]) => epoch), points.map(([, value]) => value)];
  const { svg, x, y } = frame(width, `${name} by epoch`, epochs, values, number, number, 0);
  const path = points.map(([epoch, value]) => `${x(epoch)},${y(value)}`).join(" ");
  svg.append(
    shape("polyline", { class: "line", points: path }),
    shape("circle", { class: "dot", cx: x(epochs.at(-1)), cy: y(values.at(-1)), r: 3 }),
  );
  return svg;
}

export function roundsPlot(width, rounds) {
  const [first, last] = [rounds[0].number - 0.5, rounds.at(-1).number + 0.5];
  const xs = [first, Math.max(last, first + 20)];
  const ys = [0, ...rounds.map((round) => round.wait_s + round.transfer_s)];
  const { svg, x, y } = frame(width, "Time of each round", xs, ys, String, duration, 1);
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
