// Polls status.json and draws it. Strings go in only as text nodes, and never as markup.

import { duration, number, roundsPlot, seriesPlot } from "./plots.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const NOTABLE_WAIT_S = 1;
const TONES = {
  running: "good", connected: "good", working: "good", syncing: "good",
  forming: "warning", draining: "warning", joining: "warning", "waited for": "warning",
  silent: "error", lost: "error",
};
const EXPLANATIONS = {
  exact: "Each batch is divided among the ranks, and the gradients are averaged at every step.",
  divided: "Each batch is divided among the ranks, and the weights are averaged after each window.",
  whole: "Each rank takes its own batches, and the weights are averaged after each window.",
  alone: "One rank trains. Any other rests, and keeps a copy of the weights.",
};

const byId = (id) => document.getElementById(id);
const shown = (value) => (typeof value === "number" ? number(value) : value);
const count = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
const times = (ratio) => `${ratio.toFixed(2)}×`;
const rate = (value) => Number(value.toPrecision(3)).toLocaleString("en", { maximumSignificantDigits: 3 });

function element(name, className, ...children) {
  const node = Object.assign(document.createElement(name), { className });
  node.append(...children);
  return node;
}

const cell = (...children) => element("td", "", ...children);
const prose = (...children) => element("td", "prose", ...children);
const faint = (text) => element("span", "faint", text);
const tag = (state) => element("span", `tag ${TONES[state] ?? "faint"}`, state);
const figure = (value, format) => element("td", "number", value === null ? "" : format(value));

// A row that has not changed stays, so that a selection in it survives.
function fill(id, rows, whenEmpty) {
  const body = byId(id).tBodies[0];
  const none = Object.assign(prose(faint(whenEmpty)), { colSpan: 9 });
  const fresh = (rows.length ? rows : [[none]]).map((cells) => element("tr", "", ...cells));
  const isSame = (row, i) => row.isEqualNode(body.rows[i]);
  if (fresh.length !== body.rows.length) body.replaceChildren(...fresh);
  else fresh.forEach((row, i) => isSame(row, i) || body.rows[i].replaceWith(row));
}

function gainCell(gain, rests) {
  if (gain === null) return cell();
  const costs = Number(gain.toFixed(2)) < 0;
  const verb = costs ? "cost" : "add";
  const text = `${rests ? `would ${verb}` : `${verb}s`} ${times(Math.abs(gain))}`;
  return cell(element("span", rests ? "faint" : costs ? "warning" : "", text));
}

function rankRow(rank) {
  const bar = Object.assign(element("progress", ""), { value: rank.share ?? 0 });
  const share = rank.share === null ? [] : [bar, `${Math.round(rank.share * 100)}%`];
  const logged = Object.entries(rank.metrics).map(([name, value]) => `${name} ${shown(value)}`);
  return [
    figure(rank.rank, String), prose(rank.host), cell(tag(rank.state)),
    figure(rank.samples_per_s, number), cell(...share),
    figure(rank.samples, (samples) => samples.toLocaleString("en")),
    gainCell(rank.estimated_gain, rank.state === "resting"),
    prose(faint(rank.why || logged.join(", "))),
  ];
}

function hostRow(host) {
  return [
    prose(host.name), cell(tag(host.state)), prose(host.ranks.join(", ")),
    gainCell(host.estimated_gain, host.rests),
    figure(host.link_mbit_per_s, rate),
    figure(host.round_trip_ms / 1e3, duration), figure(host.peers, String),
  ];
}

function eventRow({ at, level, event, detail, count: repeats }) {
  return [
    cell(faint(new Date(at * 1e3).toLocaleTimeString("en-GB"))),
    cell(element("span", level, repeats > 1 ? `${event} (${repeats} times)` : event)),
    prose(faint(detail)),
  ];
}

function drawSpeed({ speed, state }) {
  byId("speed").hidden = !speed;
  if (!speed) return;
  const fact = (value, text) => element("p", "", element("strong", "", value), " ", faint(text));
  const alone = `the fastest rank alone (${rate(speed.alone_samples_per_s)} samples/s)`;
  const measured = [fact(rate(speed.samples_per_s), "samples/s on all ranks")];
  const estimated = [];
  (speed.is_alone_measured ? measured : estimated).push(fact(times(speed.speedup), alone));
  estimated.push(fact(times(speed.estimated_useful_speedup), "as fast to the same loss"));
  byId("measured").replaceChildren(...measured);
  byId("estimated").replaceChildren(...estimated);
  byId("strategy-head").textContent = state === "running" ? "Strategy" : "Strategy of the last run";
  byId("strategy").textContent = speed.strategy;
  byId("explanation").textContent = EXPLANATIONS[speed.mode];
}

function drawPlots(status) {
  const rounds = byId("rounds");
  const series = Object.entries(status.series).map(([name, points]) => {
    const latest = element("span", "", `by epoch, now ${shown(status.metrics[name])}`);
    const caption = element("figcaption", "", element("h2", "", name), latest);
    return { name, points, node: element("figure", "", caption, element("div", "")) };
  });
  const top = window.scrollY; // the page is shorter until the plots are in
  byId("plots").replaceChildren(...series.map(({ node }) => node), rounds);
  const area = rounds.lastElementChild;
  const width = area.clientWidth;
  for (const { name, points, node } of series) node.lastChild.append(seriesPlot(width, name, points));
  area.replaceChildren(status.rounds.length ? roundsPlot(width, status.rounds) : faint("None yet."));
  window.scrollTo({ top });
}

function summary(status) {
  const ranksIn = (...states) => status.ranks.filter((rank) => states.includes(rank.state)).length;
  if (status.state !== "running") return `${ranksIn("joining")} of ${count(status.world_size, "rank")} joined`;
  const ranks = count(status.ranks.length - ranksIn("joining", "left", "lost"), "rank");
  const epoch = status.epochs ? ` · epoch ${status.epoch.toFixed(2)} of ${status.epochs}` : "";
  return `${ranks} on ${count(status.hosts.length, "host")} · round ${status.round}${epoch}`;
}

function notify(text) {
  Object.assign(byId("notice"), { textContent: text, hidden: !text });
}

function draw(status) {
  document.title = `flodl: ${status.state}`;
  byId("run").textContent = status.run ?? "";
  Object.assign(byId("state"), { textContent: status.state, className: tag(status.state).className });
  byId("summary").textContent = summary(status);
  const progress = status.epochs ? { value: status.epoch / status.epochs } : {};
  Object.assign(byId("progress"), { hidden: !status.epochs, ...progress });
  const late = status.waiting_for;
  const who = `rank${late.length > 1 ? "s" : ""} ${late.join(", ")}`;
  notify(status.waited_s >= NOTABLE_WAIT_S ? `Waiting for ${who} for ${duration(status.waited_s)}` : "");
  fill("ranks", status.ranks.map(rankRow), "No rank is connected.");
  fill("hosts", status.hosts.map(hostRow), "No relay is connected.");
  fill("events", status.events.map(eventRow).reverse(), "None yet.");
  drawSpeed(status);
  drawPlots(status);
}

async function poll() {
  const status = await fetch("status.json", { signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => response.json())
    .catch(() => null);
  setTimeout(poll, POLL_MS);
  document.body.classList.toggle("stale", !status);
  if (status) draw(status);
  else notify("The controller does not answer. This is the last that it said.");
}

poll();
