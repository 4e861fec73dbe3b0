// Numbers and times as text, and the few helpers that put text into elements.

export const count = (n, noun) => `${whole(n)} ${noun}${n === 1 ? "" : "s"}`;
export const whole = (value) => Math.round(value).toLocaleString("en");
export const times = (ratio) => `${ratio.toFixed(2)}×`;
export const percent = (part) => `${Math.round(part * 100)}%`;
export const rate = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });
export const isExtreme = (size) => size !== 0 && (size < 1e-3 || size >= 1e6);

export function number(value) {
  if (typeof value !== "number") return value;
  const rounded = Number(value.toPrecision(4));
  return isExtreme(Math.abs(value)) ? rounded.toExponential() : String(rounded);
}

export function duration(seconds) {
  return seconds < 1 ? `${Number((seconds * 1e3).toPrecision(2))} ms` : `${seconds.toFixed(1)} s`;
}

// In its two largest units.
export function span(seconds) {
  const total = Math.round(seconds);
  const [days, hours, minutes] = [86400, 3600, 60].map((unit) => Math.floor(total / unit));
  if (days) return `${days} d ${hours % 24} h`;
  if (hours) return `${hours} h ${minutes % 60} min`;
  return minutes ? `${minutes} min ${total % 60} s` : `${total} s`;
}

// With the day, unless that is today.
export function clock(at) {
  const date = new Date(at * 1e3);
  const time = date.toLocaleTimeString("en-GB");
  if (date.toDateString() === new Date().toDateString()) return time;
  return `${date.toLocaleDateString("en-GB", { day: "numeric", month: "short" })} ${time}`;
}

export const byId = (id) => document.getElementById(id);
export const faint = (text) => element("span", "faint", text);

export function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

// What has not changed stays, so that a selection in it survives.
export function update(parent, fresh) {
  const old = [...parent.childNodes];
  if (fresh.length !== old.length) parent.replaceChildren(...fresh);
  else fresh.forEach((node, i) => node.isEqualNode(old[i]) || old[i].replaceWith(node));
}

export function say(id, text) {
  update(byId(id), [document.createTextNode(text)]);
  byId(id).hidden = !text;
}
