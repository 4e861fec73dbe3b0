// Polls status.json and draws it. Strings go in only as text nodes, and never as markup.

import { roundsPlot, seriesPlot } from "./plots.js";
import { drawEvents, drawHosts, drawRanks, isMember, tone } from "./tables.js";
import {
  byId, clock, count, duration, element, faint, number, rate, say, span, times, update, whole,
} from "./words.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;
const NOTABLE_WAIT_S = 1;
const EXPLANATIONS = {
  exact: "Each batch is divided among the ranks, and the gradients are averaged at every step.",
  divided: "Each batch is divided among the ranks, and the weights are averaged after each window.",
  whole: "Each rank takes its own batches, and the weights are averaged after each window.",
  alone: "One rank trains. Any other rests, and keeps a copy of the weights.",
};

const hasRun = (state) => state === "running" || state === "stalled";
const endingOf = (status) => (status.state === "idle" ? status.ending : null);

function drawSpeed({ speed, state }) {
  byId("speed").hidden = !speed;
  if (!speed) return;
  const fact = (value, text) => element("p", "", element("strong", "", value), " ", faint(text));
  const alone = `the fastest rank alone (${rate(speed.alone_samples_per_s)} samples/s)`;
  const measured = [fact(rate(speed.samples_per_s), "samples/s on all ranks")];
  const estimated = [];
  (speed.is_alone_measured ? measured : estimated).push(fact(times(speed.speedup), alone));
  estimated.push(fact(times(speed.estimated_useful_speedup), "as fast to the same loss"));
  update(byId("measured"), measured);
  update(byId("estimated"), estimated);
  say("strategy-head", hasRun(state) ? "Strategy" : "Strategy of the last run");
  say("strategy", speed.strategy);
  say("explanation", EXPLANATIONS[speed.mode]);
}

function drawPlots(status) {
  const [rounds, unit, stretch] = [byId("rounds"), status.steps ? "step" : "epoch", status.steps ?? 1];
  const [curves, gaps] = [status.series, status.gaps].map((each) => new Map(Object.entries(each)));
  const figures = [...new Set([...curves.keys(), ...gaps.keys()])].map((name) => {
    const value = status.metrics[name];
    const isBroken = ["nan", "inf", "-inf"].includes(value);
    const text = `by ${unit}, ${status.state === "running" ? "now" : "last"} ${number(value)}`;
    const latest = element("span", isBroken ? "error" : "faint", text);
    const caption = element("figcaption", "", element("h2", "", name), latest);
    return [name, element("figure", "", caption, element("div", ""))];
  });
  const top = window.scrollY; // the page is shorter until the plots are in
  byId("plots").replaceChildren(...figures.map(([, node]) => node), rounds);
  const area = rounds.lastElementChild;
  const width = area.clientWidth;
  for (const [name, node] of figures) {
    const points = (curves.get(name) ?? []).map(([epoch, value]) => [epoch * stretch, value]);
    const spans = (gaps.get(name) ?? []).map((ends) => ends.map((epoch) => epoch * stretch));
    node.lastChild.append(seriesPlot(width, `${name} by ${unit}`, points, spans));
  }
  area.replaceChildren(status.rounds.length ? roundsPlot(width, status.rounds) : faint("None yet."));
  window.scrollTo({ top });
}

function place({ steps, epoch, epochs }) {
  if (steps) return [`step ${whole(epoch * steps)} of ${whole(steps)}`];
  return epochs ? [`epoch ${epoch.toFixed(2)} of ${epochs}`] : [];
}

function summary(status) {
  if (endingOf(status)) return place(status);
  if (status.state === "stalled") return ["too few hosts in touch", ...place(status)];
  if (status.state !== "running") return [`${status.ranks.length} of ${count(status.world_size, "rank")} joined`];
  const hosts = status.hosts.filter((host) => host.ranks.length);
  const ranks = count(status.ranks.filter(isMember).length, "rank");
  return [`${ranks} on ${count(hosts.length, "host")}`, `round ${status.round}`, ...place(status)];
}

function timeText({ state, elapsed_s: gone, left_s: left, epochs }, isLive) {
  if (state !== "running" || gone === null) return "";
  const rest = left === null ? "time left not yet known" : `about ${span(left)} left`;
  return `${span(gone)} gone${isLive && epochs ? ` · ${rest}` : ""}`;
}

function drawHeader(status, isLive) {
  const state = endingOf(status)?.kind ?? (isLive ? status.state : "no contact");
  document.title = `flodl: ${state}`;
  say("run", status.run ?? "");
  say("state", state);
  byId("state").className = `tag ${tone(state)}`;
  say("summary", summary(status).join(" · "));
  say("time", timeText(status, isLive));
  const progress = status.epochs ? { value: status.epoch / status.epochs } : {};
  Object.assign(byId("progress"), { hidden: !status.epochs, ...progress });
}

function drawEnding(status, heardAt, isLive) {
  const ending = endingOf(status);
  byId("ending").hidden = !ending;
  if (!ending) return;
  const { kind, at, why, advice, ranks, export: command } = ending;
  const samples = ranks.reduce((sum, rank) => sum + (rank.samples ?? 0), 0);
  const work = span(status.elapsed_s) + (samples ? ` and ${count(samples, "sample")}` : "");
  byId("ending").className = kind;
  byId("verdict").className = tone(kind);
  say("verdict", kind[0].toUpperCase() + kind.slice(1));
  const gone = isLive ? "" : ` The controller has been gone since ${clock(heardAt)}.`;
  say("totals", `At ${clock(at)}, after ${work}.${gone}`);
  say("why", why);
  say("advice", advice);
  say("export", command ?? "");
}

function notice(status, heardAt, isLive) {
  if (endingOf(status)) return "";
  if (!isLive) {
    const ago = span(Date.now() / 1e3 - heardAt);
    const standbys = status.hosts.filter((host) => host.stands_by).map((host) => host.name);
    const elsewhere = ` The run may have gone on under a standby: run flodl status on ${standbys.join(" or ")},`
      + " or open the page that its log names.";
    return `The controller does not answer. Last contact was at ${clock(heardAt)}, ${ago} ago, `
      + `and all below is from then.${standbys.length ? elsewhere : ""}`;
  }
  const late = status.waiting_for;
  const who = `rank${late.length > 1 ? "s" : ""} ${late.join(", ")}`;
  return status.waited_s >= NOTABLE_WAIT_S ? `Waiting for ${who} for ${duration(status.waited_s)}` : "";
}

function draw(status, heardAt, isLive) {
  drawHeader(status, isLive);
  drawEnding(status, heardAt, isLive);
  say("notice", notice(status, heardAt, isLive));
  byId("notice").className = `notice ${isLive ? "warning" : "error"}`;
  update(byId("warnings"), status.warnings.map((text) => element("li", "", text)));
  byId("warnings").hidden = !status.warnings.length;
  // A long window makes long waits, so others are not blamed beside the rank that is known to be slow.
  const isSlowAwaited = status.ranks.some((rank) => rank.holds_up && rank.state === "waited for");
  const isWaitLong = status.waited_s >= NOTABLE_WAIT_S && !isSlowAwaited;
  drawRanks((endingOf(status) ?? status).ranks, { isLive: isLive && status.state !== "stalled", isWaitLong, hasEnded: Boolean(endingOf(status)) });
  drawHosts(status, isLive);
  drawEvents(status.events);
  drawSpeed(status);
  drawPlots(status);
}

let last = null;

// The server holds each request for a second, and answers at once as it exits. So the page learns
// how a run ended even in a hidden tab, whose timers the browser slows.
async function poll() {
  const began = performance.now();
  const options = { headers: last ? { Prefer: "wait=1" } : {}, cache: "no-store" };
  const status = await fetch("status.json", { ...options, signal: AbortSignal.timeout(TIMEOUT_MS) })
    .then((response) => response.json())
    .catch(() => null);
  const wasHeld = performance.now() - began > POLL_MS / 2;
  const isFirst = !last;
  if (status) last = { status, heardAt: Date.now() / 1e3 };
  if (status && (wasHeld || isFirst)) poll();
  else setTimeout(poll, POLL_MS);
  if (last) draw(last.status, last.heardAt, Boolean(status));
  else say("notice", "The controller does not answer.");
}

window.addEventListener("resize", () => last && drawPlots(last.status));
poll();
