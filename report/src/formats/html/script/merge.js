// Merges a tree's nodes by function into the boxes of a flame graph, as far as those are wide enough to draw.

import { labels } from "#page/data.js";

export const ROOT = -1;
export const SMALLER = -2;

const [values, olds] = [new Float64Array(labels.length), new Float64Array(labels.length)];
const counts = new Int32Array(labels.length);

/** @typedef {{tree: Tree, isBottomUp: boolean, weights: Weights, old: Weights | null}} Graph */

/** The amounts that a box's `sources` refer to. @param {Graph} graph @param {Weights} weights */
export const amountsIn = (graph, weights) => (graph.isBottomUp ? weights.own : weights.total);

/** The nodes of the level after a box, with their sources. @param {Graph} graph @param {Flame} flame */
function nextLevel({ tree, isBottomUp, weights, old }, { label, nodes, sources }) {
  if (isBottomUp && label === ROOT) {
    const leaves = new Int32Array(weights.own.length);
    let length = 0;
    for (let node = 1; node < leaves.length; node++) if (weights.own[node] || old?.own[node]) leaves[length++] = node;
    return [leaves.subarray(0, length), leaves.subarray(0, length)];
  }
  if (isBottomUp) {
    const callers = new Int32Array(nodes.length);
    for (let at = 0; at < nodes.length; at++) callers[at] = tree.parent[nodes[at]];
    return [callers, sources];
  }
  const children = [];
  for (const node of nodes) {
    for (let child = tree.firstChild[node]; child; child = tree.sibling[child]) if (weights.total[child] || old?.total[child]) children.push(child);
  }
  return [new Int32Array(children), new Int32Array(children)];
}

/** Gives a box those of its children that are `wanted`, and one for all others. @param {Graph} graph @param {Flame} flame @param {(label: number, width: number) => boolean} wanted */
function split(graph, flame, wanted) {
  const [nodes, sources] = nextLevel(graph, flame);
  const [amounts, oldAmounts] = [amountsIn(graph, graph.weights), graph.old && amountsIn(graph, graph.old)];
  const labelOf = graph.tree.label;
  const seen = [];
  for (let at = 0; at < nodes.length; at++) {
    if (!nodes[at]) continue;
    const label = labelOf[nodes[at]];
    if (counts[label]++ === 0) seen.push(label);
    values[label] += amounts[sources[at]];
    if (oldAmounts) olds[label] += oldAmounts[sources[at]];
  }
  /** @param {number} label @param {number} length @returns {Flame} */
  const box = (label, length) => ({ label, path: [...flame.path, label], nodes: new Int32Array(length), sources: new Int32Array(length), value: 0, old: 0, children: [] });
  const smaller = box(SMALLER, 0);
  // From here on, `counts` has each label's place among the children, from 1.
  for (const label of seen) {
    const child = wanted(label, values[label] + olds[label]) ? box(label, counts[label]) : smaller;
    child.value += values[label];
    child.old += olds[label];
    counts[label] = child === smaller ? 0 : flame.children.push(child);
    values[label] = olds[label] = 0;
  }
  const filled = new Int32Array(flame.children.length);
  for (let at = 0; at < nodes.length && filled.length; at++) {
    const index = nodes[at] ? counts[labelOf[nodes[at]]] - 1 : -1;
    if (index < 0) continue;
    flame.children[index].nodes[filled[index]] = nodes[at];
    flame.children[index].sources[filled[index]++] = sources[at];
  }
  for (const label of seen) counts[label] = 0;
  flame.children.sort((one, other) => other.value + other.old - one.value - one.old);
  return smaller;
}

/**
 * The boxes from the root to the one that `focus` leads to, if it leads that far. That one has its descendants, down to one of its `parts`.
 * @param {Graph} graph @param {number[]} focus @param {number} parts
 */
export function merge(graph, focus, parts) {
  const root = new Int32Array(1);
  /** @type {Flame[]} */
  const line = [{ label: ROOT, path: [], nodes: root, sources: root, value: graph.weights.total[0], old: graph.old?.total[0] ?? 0, children: [] }];
  for (const next of focus) {
    const last = line[line.length - 1];
    split(graph, last, (label) => label === next);
    const child = last.children.pop();
    if (!child) break;
    line.push(child);
  }
  const top = line[line.length - 1];
  const least = (top.value + top.old) / parts;
  for (const pending = [top]; pending.length; ) {
    const flame = /** @type {Flame} */ (pending.pop());
    const smaller = split(graph, flame, (_, width) => width >= least);
    pending.push(...flame.children);
    if (smaller.value + smaller.old >= least) flame.children.push(smaller);
  }
  return line;
}
