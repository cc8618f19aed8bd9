// Throughput and latency, from how the fleet's totals change between two looks.

import { byId, element, setText } from "./dom.js";
import { count, duration } from "./format.js";

const SPAN_SECONDS = 120;
// A line is drawn across a gap this short.
const GAP_SECONDS = 10;
const SVG = "http://www.w3.org/2000/svg";

const drawThroughput = newPlot("throughput", count);
const drawFirstToken = newPlot("first-token", duration);
const drawBetweenTokens = newPlot("between-tokens", duration);
let previous;

export function plot(models) {
  const current = { time: performance.now() / 1000, totals: new Map(models.map((model) => [model.id, model.totals])) };
  if (previous) {
    const growth = growthBetween(previous.totals, current.totals);
    drawThroughput(current.time, (growth.completion_tokens ?? 0) / (current.time - previous.time));
    drawFirstToken(current.time, meanOf(growth, "first_token"));
    drawBetweenTokens(current.time, meanOf(growth, "between_tokens"));
  }
  previous = current;
}

// No figure is known while the gateway is silent, and none is worked out across the gap.
export function interruptPlots() {
  previous = undefined;
  for (const figure of document.querySelectorAll(".plots strong")) setText(figure, "–");
}

function growthBetween(before, after) {
  const growth = {};
  for (const [model, totals] of after) {
    for (const [name, total] of Object.entries(before.has(model) ? totals : {})) {
      // A total falls when Redis is emptied.
      growth[name] = (growth[name] ?? 0) + Math.max(total - (before.get(model)[name] ?? 0), 0);
    }
  }
  return growth;
}

// NaN if nothing was observed.
function meanOf(growth, histogram) {
  const sum = `${histogram}:ms`;
  // A batch's lines are meant to wait, so they are left out.
  const live = (name) => (growth[name] ?? 0) - (growth[`batch:${name}`] ?? 0);
  const buckets = Object.keys(growth).filter((name) => name.startsWith(`${histogram}:`) && name !== sum);
  return live(sum) / buckets.reduce((total, name) => total + live(name), 0);
}

function newPlot(id, format) {
  const [latest, scale] = [element("strong", "", "–"), element("p", "faint", "Nothing yet")];
  const [chart, line] = [document.createElementNS(SVG, "svg"), document.createElementNS(SVG, "path")];
  chart.setAttribute("viewBox", `${-SPAN_SECONDS} -1 ${SPAN_SECONDS} 1`);
  chart.setAttribute("preserveAspectRatio", "none");
  chart.ariaHidden = true;
  chart.append(line);
  byId(id).append(latest, chart, scale);
  let points = [];
  return (now, value) => {
    if (Number.isFinite(value)) points.push({ time: now, value });
    points = points.filter((point) => now - point.time <= SPAN_SECONDS);
    const peak = Math.max(0, ...points.map((point) => point.value));
    const steps = points.map(({ time, value }, index) => {
      const isJoined = index > 0 && time - points[index - 1].time < GAP_SECONDS;
      return `${isJoined ? "L" : "M"}${time - now} ${-value / (peak || 1)}h0`;
    });
    line.setAttribute("d", steps.join(""));
    setText(latest, points.length ? format(points.at(-1).value) : "–");
    setText(scale, peak ? `Peak ${format(peak)}` : "Nothing seen lately");
  };
}
