// Merges a tree's nodes by function, from the top down or from the bottom up. No selection changes that, so what has been merged is kept.

import { labels } from "#page/data.js";

export const ROOT = -1;

const counts = new Int32Array(labels.length);
/** @type {Map<Tree, Branch>[]} */
const roots = [new Map(), new Map()];

/** @param {Tree} tree @param {boolean} isBottomUp @returns {Branch} */
export function rootOf(tree, isBottomUp) {
  const known = roots[Number(isBottomUp)];
  if (!known.has(tree)) {
    const isLeaf = new Uint8Array(isBottomUp ? tree.parent.length : 1);
    for (let stack = 0; stack < tree.leaf.length && isBottomUp; stack++) isLeaf[tree.leaf[stack]] = 1;
    const leaves = new Int32Array(isBottomUp ? tree.leaf.length : 1);
    let length = 0;
    for (let node = 0; node < isLeaf.length; node++) if (isLeaf[node] || !isBottomUp) leaves[length++] = node;
    const sources = leaves.subarray(0, length);
    known.set(tree, { label: ROOT, depth: 0, sources, next: isBottomUp ? sources.slice() : null, children: null, ending: sources });
  }
  return /** @type {Branch} */ (known.get(tree));
}

/** @param {Tree} tree @param {Int32Array} nodes */
function childrenOf({ firstChild, sibling }, nodes) {
  const children = [];
  for (const node of nodes) for (let child = firstChild[node]; child; child = sibling[child]) children.push(child);
  return new Int32Array(children);
}

let spare = new Int32Array();

/** The branches one level further. From the bottom up, each is a part of its parent's arrays, which are sorted for that. @param {Tree} tree @param {Branch} branch */
export function split(tree, branch) {
  if (branch.children) return branch.children;
  const { label: labelOf, parent } = tree;
  const nodes = branch.next ?? childrenOf(tree, branch.sources);
  const sources = branch.next ? branch.sources : nodes;
  const { length } = nodes;
  if (spare.length < 3 * length) spare = new Int32Array(3 * length);
  const [keys, oldSources, parents] = [0, 1, 2].map((part) => spare.subarray(part * length, (part + 1) * length));
  oldSources.set(sources);
  const seen = [];
  let ended = 0;
  for (let at = 0; at < length; at++) {
    const label = (keys[at] = nodes[at] ? labelOf[nodes[at]] : ROOT);
    parents[at] = parent[nodes[at]];
    if (label === ROOT) ended++;
    else if (counts[label]++ === 0) seen.push(label);
  }
  branch.ending = sources.subarray(0, ended);
  let end = ended;
  // From here on, `counts` has each label's next place.
  branch.children = seen.map((label) => {
    const start = end;
    end += counts[label];
    counts[label] = start;
    const own = sources.subarray(start, end);
    return { label, depth: branch.depth + 1, sources: own, next: branch.next?.subarray(start, end) ?? null, children: null, ending: own };
  });
  for (let at = 0, endedAt = 0; at < length; at++) {
    const place = keys[at] === ROOT ? endedAt++ : counts[keys[at]]++;
    nodes[place] = parents[at];
    sources[place] = oldSources[at];
  }
  for (const label of seen) counts[label] = 0;
  return branch.children;
}

/** The frame that one of a branch's sources has in it. @param {Tree} tree @param {Branch} branch @param {number} source */
export function frameIn(tree, { next, depth }, source) {
  for (let level = 1; next && level < depth; level++) source = tree.parent[source];
  return tree.frame[source];
}

/** A function that gives the amount of a branch. It reads each stack's amount only once. @param {Weights} weights */
export function weigher({ own, total }) {
  /** @type {Map<Branch, number>} */
  const known = new Map();
  /** @param {Float64Array} amounts @param {Int32Array} nodes */
  function add(amounts, nodes) {
    let sum = 0;
    for (let at = 0; at < nodes.length; at++) sum += amounts[nodes[at]];
    return sum;
  }
  /** @param {Branch} branch @returns {number} */
  function amountOf(branch) {
    if (!branch.next) return add(total, branch.sources);
    const amount = known.get(branch) ?? (branch.children ?? []).reduce((sum, child) => sum + amountOf(child), add(own, branch.ending));
    known.set(branch, amount);
    return amount;
  }
  return amountOf;
}
