// The tables of ranks, hosts and events.

import {
  byId, clock, count, duration, element, faint, number, percent, rate, times, update, whole,
} from "./words.js";

const TONES = {
  running: "good", connected: "good", working: "good", syncing: "good", finished: "done",
  forming: "warning", draining: "warning", joining: "warning", "waited for": "warning",
  "costs time": "warning", stopped: "warning",
  silent: "error", lost: "error", failed: "error", "no contact": "error", stalled: "error",
};
const GONE = ["left", "lost", "failed"];

export const tone = (state) => TONES[state] ?? "faint";
export const isMember = (rank) => ![...GONE, "joining"].includes(rank.state);

const cell = (...children) => element("td", "", ...children);
const prose = (...children) => element("td", "prose", ...children);
const figure = (value, format) => element("td", "number", ...(value === null ? [] : [format(value)]));

function stateCell(state, isLive) {
  const text = isLive || GONE.includes(state) ? state : "unknown";
  return cell(element("span", `tag ${tone(text)}`, text));
}

// A column that no row fills is left out. On a narrow screen each cell shows its column's name.
function fill(id, rows, whenEmpty) {
  const table = byId(id);
  [...(table.tHead?.rows[0].cells ?? [])].forEach((head, column) => {
    head.hidden = rows.every((cells) => !cells[column].textContent);
    for (const cells of rows) {
      cells[column].hidden = head.hidden;
      cells[column].dataset.label = head.textContent;
      cells[column].classList.toggle("blank", !cells[column].textContent);
    }
  });
  const shown = rows.length ? rows : [[prose(faint(whenEmpty))]];
  update(table.tBodies[0], shown.map((cells) => element("tr", "", ...cells)));
}

function gainCell(gain, rests) {
  if (gain === null) return cell();
  const costs = Number(gain.toFixed(2)) < 0;
  const verb = costs ? "cost" : "add";
  const text = `${rests ? `would ${verb}` : `${verb}s`} ${times(Math.abs(gain))}`;
  return cell(element("span", rests ? "faint" : costs ? "warning" : "", text));
}

function latestCell(rank) {
  const logged = Object.entries(rank.metrics).map(([name, value]) => `${name} ${number(value)}`);
  const lines = [element("div", rank.state === "failed" ? "error" : "faint", rank.why || logged.join(", "))];
  if (rank.rejected_windows) {
    const text = `${count(rank.rejected_windows, "window")} rejected, the last because ${rank.why_rejected}`;
    lines.push(element("div", "warning", text));
  }
  return prose(...lines);
}

// Every round waits for somebody, so only a long wait, or waits that add up, single a rank out.
function rankState(rank, isWaitLong) {
  if (rank.holds_up) return "costs time";
  return rank.state === "waited for" && !isWaitLong ? "working" : rank.state;
}

export function drawRanks(ranks, { isLive, isWaitLong, hasEnded }) {
  const row = (rank) => {
    const bar = Object.assign(element("progress", ""), { value: rank.share ?? 0, ariaHidden: "true" });
    const hasShare = rank.share !== null && (hasEnded || isMember(rank));
    return [
      figure(rank.rank, String), prose(rank.host), stateCell(rankState(rank, isWaitLong), isLive),
      figure(rank.samples_per_s, rate),
      cell(...(hasShare ? [bar, percent(rank.share)] : [])),
      figure(rank.samples, whole), gainCell(rank.estimated_gain, rank.state === "resting"),
      latestCell(rank),
    ];
  };
  fill("ranks", ranks.map(row), "No rank is connected.");
}

export function drawHosts({ hosts, lost_hosts: lost }, isLive) {
  const row = (host) => [
    prose(host.name, ...(host.stands_by ? [faint(" (stands by)")] : [])),
    stateCell(host.state, isLive), prose(host.ranks.join(", ")),
    gainCell(host.estimated_gain, host.rests), figure(host.link_mbit_per_s, rate),
    figure(host.round_trip_ms / 1e3, duration), figure(host.peers, String), prose(),
  ];
  const lostRow = ({ name, at, why }) => [
    prose(name), stateCell("lost"), cell(), cell(), cell(), cell(), cell(),
    prose(faint(`${clock(at)}: ${why}`)),
  ];
  fill("hosts", [...hosts.map(row), ...lost.map(lostRow)], "No host is connected.");
}

export function drawEvents(events) {
  const row = ({ at, level, text, count: repeats }) => [
    cell(faint(clock(at))),
    prose(element("span", level, text), ...(repeats > 1 ? [faint(` (the last of ${whole(repeats)})`)] : [])),
  ];
  fill("events", events.map(row).reverse(), "None yet.");
}
