// Memory over time: one space stacked by its largest stacks, and the others as lines. Dragging selects a time.

import { CALLS, PERIODS, SPACES, SPACE_NAMES, current, figures, frames, overview, usedSpaces } from "#page/data.js";
import { COLOURS, find, make, refill, swatch } from "#page/dom.js";
import { drawLanes } from "#page/lanes.js";
import { hasEveryOwner, hasProcess, isTimed } from "#page/selection.js";
import { openStack } from "#page/stack.js";
import { update } from "#page/state.js";
import { framesOf } from "#page/tree.js";
import { moment, place, size } from "#page/words.js";

/** @typedef {{name: string, colour: string, held: number[], stack?: number}} Series */

const { moments } = figures;
const WEDGES = COLOURS.length - 1;
const LINE_COLOURS = ["#e11d48", "#a16207", "#0d9488", "#9333ea", "#c026d3"];
/** A line that is this many times higher than the stacked space would flatten that, and starts hidden. */
const FLATTENING = 4;

/** The lines that the user has switched on or off. @type {Map<string, boolean>} */
const switches = new Map();
/** @type {{key: string, chart: any, wedges: Series[], lines: Series[]} | null} */
let drawn = null;

/** What some groups of cells hold at each moment. `groupOf` gives -1 for a cell to skip. @param {(cell: number) => number} groupOf @param {number} groups */
function levels(groupOf, groups) {
  const { period, bytes, goneBytes, leftBytes } = current.cells;
  const changes = Array.from({ length: groups }, () => new Float64Array(PERIODS + 2));
  for (let at = 0; at < period.length; at++) {
    const group = groupOf(at);
    if (group < 0) continue;
    changes[group][period[at] + 1] += bytes[at] - goneBytes[at];
    // What a process has left still counts at the end of its last period.
    changes[group][period[at] + 2] -= leftBytes[at];
  }
  return changes.map((own) => {
    let held = 0;
    return moments.map((_, index) => Math.max((held += own[index]), 0));
  });
}

/** The stacks that hold most over time, and one for the others. @param {Selected} selected @param {Tree} tree @param {number} space @returns {Series[]} */
function wedgesOf({ owners }, tree, space) {
  const { space: spaces, stack, owner, period, bytes, goneBytes, leftBytes } = current.cells;
  const areas = new Float64Array(tree.parent.length);
  const isChosen = (/** @type {number} */ at) => spaces[at] === space && owners[owner[at]];
  for (let at = 0; at < stack.length; at++) {
    if (!isChosen(at)) continue;
    const [from, to] = [moments[period[at]], moments[period[at] + 1]];
    areas[tree.leaf[stack[at]]] += (bytes[at] - goneBytes[at]) * (moments[PERIODS] - from) - leftBytes[at] * (moments[PERIODS] - to);
  }
  /** @type {number[]} */
  const largest = [];
  for (let node = 0, least = 0; node < areas.length; node++) {
    if (areas[node] <= least) continue;
    largest.push(node);
    largest.sort((one, other) => areas[other] - areas[one]).splice(WEDGES);
    least = largest.length === WEDGES ? areas[largest[WEDGES - 1]] : 0;
  }
  const nodes = largest.filter((node) => areas[node] >= areas[largest[0]] / 500);
  const groups = new Uint8Array(areas.length).fill(nodes.length);
  nodes.forEach((node, index) => (groups[node] = index));
  const held = levels((at) => (isChosen(at) ? groups[tree.leaf[stack[at]]] : -1), nodes.length + 1);
  const names = nodes.map((node) => place(frames[tree.blamed[node]]));
  /** Stacks with one line are told apart by where they first differ. @param {number} node @param {number} index */
  const nameOf = (node, index) => {
    const twin = names.findIndex((name, other) => name === names[index] && other !== index);
    const others = twin < 0 ? null : framesOf(tree, nodes[twin]);
    const own = others && framesOf(tree, node).find((frame, depth) => frame !== others[depth]);
    return own ? `${names[index]} via ${place(own)}` : names[index];
  };
  const wedges = nodes.map((node, index) => ({ name: nameOf(node, index), colour: COLOURS[index], held: held[index], stack: tree.leaf.indexOf(node) }));
  return [...wedges, { name: "other stacks", colour: COLOURS[WEDGES], held: held[nodes.length] }].filter((wedge) => wedge.held.some(Boolean));
}

/** The other spaces and the RSS. @param {Selected} selected @param {number} stacked @returns {Series[]} */
function linesOf({ state, owners }, stacked) {
  const { space, owner } = current.cells;
  const held = levels((at) => (space[at] !== stacked && space[at] !== CALLS && owners[owner[at]] ? space[at] : -1), CALLS);
  const resident = moments.map(() => 0);
  figures.resident.forEach(([index, process, bytes]) => (resident[index] += hasProcess(state, process) && state.thread < 0 ? bytes : 0));
  // The last moment comes after every process has ended.
  resident[PERIODS] ||= resident[PERIODS - 1];
  const all = [...held.map((own, index) => ({ name: SPACE_NAMES[index], colour: LINE_COLOURS[index], held: own })), { name: "RSS", colour: "#8891a5", held: resident }];
  return all.filter((line) => line.held.some(Boolean));
}

/** @param {Series} line @param {Series[]} wedges */
function isShown(line, wedges) {
  const highest = Math.max(...moments.map((_, index) => wedges.reduce((sum, wedge) => sum + wedge.held[index], 0)));
  return switches.get(line.name) ?? (!highest || Math.max(...line.held) < FLATTENING * highest);
}

/** The index of the moment that is nearest to a time. @param {number} ns */
export const snap = (ns) => moments.reduce((best, own, index) => (Math.abs(own - ns) < Math.abs(moments[best] - ns) ? index : best), 0);

/** Selects the periods that best match a time. @param {number} start @param {number} end */
export function selectTime(start, end) {
  const [from, to] = [snap(start), snap(end)];
  const around = Math.min(Math.max(moments.findLastIndex((own) => own <= (start + end) / 2), 0), PERIODS - 1);
  update(from < to ? { from, to } : { from: around, to: around + 1 });
}

/** The wedge at a point of the chart. @param {Series[]} wedges @param {number} ns @param {number} bytes */
function wedgeAt(wedges, ns, bytes) {
  const after = Math.max(moments.findIndex((own) => own >= ns), 1);
  const part = (ns - moments[after - 1]) / (moments[after] - moments[after - 1]);
  return wedges.find(({ held }) => (bytes -= held[after - 1] + part * (held[after] - held[after - 1])) <= 0);
}

/** @param {State} state @param {number} space @param {Series[]} wedges @param {Series[]} lines @param {number[]} range */
function makeChart(state, space, wedges, lines, range) {
  const tops = wedges.map((_, top) => moments.map((_, index) => wedges.slice(0, top + 1).reduce((sum, wedge) => sum + wedge.held[index], 0)));
  const plain = { points: { show: false }, spanGaps: true };
  const layers = [
    ...wedges.map(({ colour }, index) => ({ points: [moments, tops[index]], options: { fill: colour, stroke: colour, width: 0 } })).reverse(),
    ...lines.filter((line) => isShown(line, wedges)).map(({ colour, held }) => ({ points: [moments, held], options: { stroke: colour, width: 2, dash: [6, 4] } })),
  ];
  // A peak between two moments shows only in this, which lies behind the rest.
  const highest = { points: [overview.curveTimes, overview.curves[SPACES[space]]], options: { fill: "#8891a533", stroke: "#8891a533", width: 0 } };
  if (hasEveryOwner(state) && overview.curveTimes.length > 0) layers.unshift(highest);
  const axis = { stroke: "#8891a5", grid: { stroke: "#8891a525", width: 1 }, ticks: { show: false } };
  /** @param {unknown} _ @param {number[]} all */
  const times = (_, all) => all.map((ns) => moment(ns, all[1] - all[0], range[1]));
  const sizes = { size: 72, incrs: Array.from({ length: 50 }, (_, power) => 2 ** power), values: (/** @type {unknown} */ _, /** @type {number[]} */ all) => all.map(size) };
  const options = {
    width: find("timeline").clientWidth, height: 250, legend: { show: false }, padding: [8, 24, 0, 0],
    scales: { x: { time: false, range }, y: { range: (/** @type {unknown} */ _, /** @type {number} */ __, /** @type {number} */ most) => [0, 1.05 * most || 1] } },
    axes: [{ ...axis, size: 26, space: 80, values: times }, { ...axis, ...sizes }],
    series: [{}, ...layers.map((layer) => ({ ...plain, ...layer.options }))],
    cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 4 }, bind: { dblclick: () => () => update({ from: 0, to: PERIODS, zoom: 0 }) } },
    hooks: { setSelect: [() => chart.select.width > 0 && selectTime(chart.posToVal(chart.select.left, "x"), chart.posToVal(chart.select.left + chart.select.width, "x"))] },
  };
  const chart = new uPlot(options, layers.length ? uPlot.join(layers.map((layer) => layer.points)) : [moments], find("timeline"));
  const pointed = () => wedgeAt(wedges, chart.posToVal(chart.cursor.left, "x"), chart.posToVal(chart.cursor.top, "y"));
  chart.over.addEventListener("mousemove", () => {
    const wedge = pointed();
    const index = snap(chart.posToVal(chart.cursor.left, "x"));
    chart.over.title = wedge ? `${wedge.name}: ${size(wedge.held[index])} after ${moment(moments[index], moments[1] - moments[0])}` : "";
  });
  let pressedAt = 0;
  chart.over.addEventListener("mousedown", (/** @type {MouseEvent} */ event) => (pressedAt = event.clientX));
  chart.over.addEventListener("mouseup", (/** @type {MouseEvent} */ event) => {
    const stack = Math.abs(event.clientX - pressedAt) < 4 ? pointed()?.stack : undefined;
    // The library is still to end its own drag, which clears the selection that is shown.
    setTimeout(() => (stack === undefined ? dispatchEvent(new Event("hashchange")) : openStack(stack)));
  });
  return chart;
}

/** @param {State} state @param {Series[]} wedges @param {Series[]} lines @param {Tree} tree */
function drawLegend(state, wedges, lines, tree) {
  /** @param {Series} series @param {object} properties */
  const entry = ({ name, colour }, properties) => make("button", { title: name, ...properties }, swatch(colour), make("span", {}, name));
  /** @param {Series} wedge */
  const ofWedge = (wedge) => {
    const { stack } = wedge;
    if (stack === undefined) return entry(wedge, { disabled: true });
    return entry(wedge, { ariaPressed: `${tree.leaf[stack] === tree.leaf[state.stack]}`, onclick: () => openStack(stack) });
  };
  /** @param {Series} line */
  const ofLine = (line) => {
    const onclick = () => {
      switches.set(line.name, !isShown(line, wedges));
      dispatchEvent(new Event("hashchange"));
    };
    return entry(line, { className: "line", ariaPressed: `${isShown(line, wedges)}`, onclick });
  };
  refill(find("legend"), [...wedges.map(ofWedge), ...lines.map(ofLine)]);
}

/** @param {Selected} selected @param {Tree} tree */
export function drawTimeline(selected, tree) {
  const { state } = selected;
  const space = state.space === "calls" ? (usedSpaces.find((one) => one !== CALLS) ?? 0) : SPACES.indexOf(state.space);
  const range = state.zoom ? [moments[state.from], moments[state.to]] : [moments[0], moments[PERIODS]];
  const key = JSON.stringify([space, state.rank, state.process, state.thread, state.frames, range, [...switches], find("timeline").clientWidth]);
  if (drawn?.key !== key) {
    drawn?.chart.destroy();
    const [wedges, lines] = [wedgesOf(selected, tree, space), linesOf(selected, space)];
    drawn = { key, wedges, lines, chart: makeChart(state, space, wedges, lines, range) };
    drawLanes(state, tree, range, selectTime);
  }
  const { chart, wedges, lines } = drawn;
  drawLegend(state, wedges, lines, tree);
  // A new chart has its scales only after the present task.
  queueMicrotask(() => {
    const [left, right] = [state.from, state.to].map((index) => chart.valToPos(moments[index], "x"));
    chart.setSelect({ left, top: 0, width: isTimed(state) && !state.zoom ? right - left : 0, height: chart.over.clientHeight }, false);
    find("lanes").style.cssText = `margin-left: ${chart.over.offsetLeft}px; width: ${chart.over.clientWidth}px`;
  });
}
