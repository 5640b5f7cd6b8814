// Draws the flame graph, and what is known of the box under the pointer or the keyboard.

import { ROOT, frameIn } from "#page/branches.js";
import { figures, frames, labels } from "#page/data.js";
import { copier, find, make } from "#page/dom.js";
import { SMALLER, amountsIn, merge } from "#page/merge.js";
import { read, update } from "#page/state.js";
import { within } from "#page/tree.js";
import { colourOf, counted, fileAndLine, measuresOf, share, shortened, signed } from "#page/words.js";

/** @typedef {import("#page/merge.js").Graph} Graph */
/** @typedef {{data: Flame, x0: number, x1: number, depth: number, parent: Box | null, children?: Box[]}} Box */

const ROW_PIXELS = 21;
const LEAST_PIXELS = 4;
const MAX_LINES = 5;

/** @param {Flame} flame */
const nameOf = ({ label }) => (label === ROOT ? "all" : label === SMALLER ? "(smaller functions)" : labels[label]);

/** @param {Graph} graph @param {Flame} flame @param {(value: number) => string} show */
function amountOf(graph, { value, old }, show) {
  return graph.old ? `${signed(show)(value - old)}, from ${show(old)} to ${show(value)}` : `${show(value)} (${share(value, graph.weights.total[0])})`;
}

/** A box stands for all the lines of its function that it has merged. @param {Graph} graph @param {Flame} flame @param {(value: number) => string} show */
function describe(graph, flame, show) {
  const amounts = amountsIn(graph, graph.weights);
  /** @type {Map<number, number>} */
  const byFrame = new Map();
  for (const source of flame.label >= 0 ? flame.branch.sources : []) {
    if (!amounts[source]) continue;
    const frame = frameIn(graph.tree, flame.branch, source);
    if (frames[frame].file) byFrame.set(frame, (byFrame.get(frame) ?? 0) + amounts[source]);
  }
  const lines = [...byFrame].sort((one, other) => other[1] - one[1]);
  const rest = lines.splice(MAX_LINES);
  const items = lines.map(([frame, amount]) => make("li", {}, `${show(amount)} at ${fileAndLine(frames[frame], true)}`, frames[frame].source && make("code", {}, frames[frame].source)));
  if (rest.length) items.push(make("li", {}, `${show(rest.reduce((sum, [, amount]) => sum + amount, 0))} at ${counted(rest.length, "other line")}`));
  const heading = make("div", { className: "bar" }, make("b", {}, amountOf(graph, flame, show)), make("code", {}, nameOf(flame)), copier(() => nameOf(flame)));
  find("detail").replaceChildren(heading, make("ul", {}, ...items));
}

/** Red for what has grown, and blue for what has shrunk. @param {Flame} flame */
function changeColour({ value, old }) {
  const change = (value - old) / Math.max(value, old);
  return `hsl(${change > 0 ? 2 : 215} ${90 * Math.sqrt(Math.abs(change))}% ${84 - 16 * Math.abs(change)}%)`;
}

/** The boxes of a line of them, and of the descendants of its last. @param {Flame[]} line @returns {Box[]} */
function layOut(line) {
  /** @param {Flame} flame */
  const width = ({ value, old }) => value + old;
  const top = d3.hierarchy(line.at(-1)).sum((/** @type {Flame} */ flame) => Math.max(flame.children.reduce((rest, child) => rest - width(child), width(flame)), 0));
  /** @type {Box[]} */
  const below = d3.partition().size([1, 1])(top).descendants();
  /** @type {Box[]} */
  const above = line.slice(0, -1).map((data, depth) => ({ data, x0: 0, x1: 1, depth, parent: null }));
  below.forEach((box) => (box.depth += above.length));
  const all = [...above, ...below];
  above.forEach((box, depth) => {
    box.children = [all[depth + 1]];
    all[depth + 1].parent = box;
  });
  return all;
}

/** The box that an arrow key leads to. @param {Box[]} boxes @param {Box} box @param {string} key */
function neighbour(boxes, box, key) {
  const level = boxes.filter((other) => other.depth === box.depth);
  const ways = { ArrowUp: box.parent, ArrowDown: box.children?.[0], ArrowLeft: level[level.indexOf(box) - 1], ArrowRight: level[level.indexOf(box) + 1] };
  return new Map(Object.entries(ways)).get(key);
}

/** @param {Selected} selected @param {Graph} graph @param {boolean[] | null} matches */
function note({ state, measure, stacks }, graph, matches) {
  const [name, show] = measuresOf(state.space)[measure];
  const whole = graph.weights.total[0];
  const found = matches && within(graph.tree, graph.weights, matches);
  const leftOut = graph.weights.own[graph.tree.leaf[0]];
  return [
    !stacks[measure] ? "Totals do not keep calls by time." : !whole && !graph.old?.total[0] && `Nothing is selected by "${name}".`,
    found !== null && `${show(found)} (${share(found, whole)}) is in the functions that match.`,
    leftOut && `${show(leftOut)} is in ${counted(figures.leftOut, "stack")} that the page has no room for, and that a search does not see.`,
    state.measure === "peak" && measure !== "peak" && state.space !== "calls" && `The page has no peak of this selection, so this is what is ${name}. Its command gives the peak.`,
    measure === "grew" && "Stacks that shrank are left out.",
    graph.old && "Red has grown, and blue has shrunk. A width is the sum of both traces.",
    !matches && whole && "Click or Enter zooms in, and Escape goes back. Arrow keys move.",
  ].filter(Boolean).join(" ");
}

/** @param {Selected} selected @param {Graph} graph */
export function drawFlames(selected, graph) {
  const { state, measure } = selected;
  const [, show] = measuresOf(state.space)[measure];
  const term = state.search.trim().toLowerCase();
  const matches = term ? labels.map((label) => label.toLowerCase().includes(term)) : null;
  const area = find("flames");
  const pixels = area.clientWidth;
  const line = merge(graph, state.focus ? state.focus.split(".").map(Number) : [], pixels / LEAST_PIXELS);
  const boxes = line[0].value + line[0].old ? layOut(line) : [];
  const hadKeyboard = area.contains(document.activeElement);
  /** @param {Box} box */
  const colour = ({ data }) => {
    if (matches?.[data.label]) return "#e879f9";
    return graph.old ? changeColour(data) : data.label < 0 ? "var(--runtime)" : colourOf(frames[frameIn(graph.tree, data.branch, data.branch.sources[0])]);
  };
  /** @param {Box} box */
  const text = ({ data, x0, x1 }) => {
    const room = ((x1 - x0) * pixels) / 7;
    const choices = room < 3 ? [""] : [3, 2, 1].map((parts) => shortened(nameOf(data), parts));
    return choices.find((choice) => choice.length <= room) ?? choices.at(-1);
  };
  /** @param {Box} box */
  const zoom = ({ data }) => data.label !== SMALLER && update({ focus: data.path.join(".") });
  const elements = d3.select(area).selectAll("div").data(boxes).join("div")
    .attr("role", "treeitem")
    .attr("class", (/** @type {Box} */ box) => (box.depth < line.length - 1 ? "frame above" : "frame"))
    .attr("tabindex", (/** @type {Box} */ box) => (box.depth === line.length - 1 ? 0 : -1))
    .attr("title", (/** @type {Box} */ box) => `${nameOf(box.data)}: ${amountOf(graph, box.data, show)}`)
    .attr("style", (/** @type {Box} */ box) => `left: ${100 * box.x0}%; width: ${100 * (box.x1 - box.x0)}%; top: ${ROW_PIXELS * box.depth}px; background: ${colour(box)}`)
    .text(text)
    .on("pointermove focus", (/** @type {Event} */ _, /** @type {Box} */ box) => box !== described && describe(graph, (described = box).data, show))
    .on("click", (/** @type {Event} */ _, /** @type {Box} */ box) => zoom(box))
    .on("keydown", (/** @type {KeyboardEvent} */ event, /** @type {Box} */ box) => {
      const next = neighbour(boxes, box, event.key);
      if (next) elements[boxes.indexOf(next)].focus();
      if (event.key.startsWith("Arrow") && !event.altKey) event.preventDefault();
      if (event.key === "Enter") zoom(box);
      if (event.key === "Escape") update({ focus: read().focus.split(".").slice(0, -1).join(".") });
    })
    .nodes();
  area.style.height = `${ROW_PIXELS * boxes.reduce((most, box) => Math.max(most, box.depth + 1), 0)}px`;
  find("flame-note").textContent = note(selected, graph, matches);
  let described = boxes[line.length - 1];
  describe(graph, line[line.length - 1], show);
  if (hadKeyboard) elements[line.length - 1]?.focus({ preventScroll: true });
}
