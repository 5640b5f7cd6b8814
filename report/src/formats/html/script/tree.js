// The stacks as a tree of frames, and sums over it.

import { zeros } from "#page/buffers.js";
import { columnsOf, frames, labels } from "#page/data.js";

/** @type {Map<string, Tree>} */
const trees = new Map();

/** @param {Tree} tree */
function markOutermost({ parent, label, firstChild, sibling, isOutermost }) {
  const open = new Int32Array(labels.length);
  for (let node = firstChild[0]; node; ) {
    isOutermost[node] = Number(open[label[node]]++ === 0);
    let next = firstChild[node];
    for (; !next && node; node = parent[node]) {
      open[label[node]]--;
      next = sibling[node];
    }
    node = next;
  }
}

/** @param {string} mode */
function build(mode) {
  const { distance, frame, leaf } = columnsOf(mode);
  const [parent, label, firstChild, sibling, blamed] = Array.from({ length: 5 }, () => new Int32Array(frame.length));
  for (let node = 1; node < frame.length; node++) {
    const own = frames[frame[node]];
    const above = (parent[node] = node - distance[node]);
    label[node] = own.label;
    sibling[node] = firstChild[above];
    firstChild[above] = node;
    // The innermost of the user's own frames is to blame, and a Python line before their extension.
    const outer = frames[blamed[above]];
    const isOuters = above > 0 && !outer.isRuntime && (own.isRuntime || (outer.isPython && !own.isPython));
    const isPurpose = above > 0 && own.isRuntime && labels[outer.label].startsWith("(");
    blamed[node] = isOuters || isPurpose ? blamed[above] : frame[node];
  }
  const blamedOf = new Int32Array(leaf.length);
  for (let stack = 0; stack < leaf.length; stack++) blamedOf[stack] = blamed[leaf[stack]];
  const isOutermost = new Uint8Array(frame.length);
  const tree = { parent, frame, label, firstChild, sibling, isOutermost, blamed, leaf, blamedOf };
  markOutermost(tree);
  return tree;
}

/** The tree for a way to show frames. @param {string} mode */
export function treeOf(mode) {
  const tree = trees.get(mode) ?? build(mode);
  trees.set(mode, tree);
  return tree;
}

/** A node's frames, from the innermost. @param {Tree} tree @param {number} node */
export function framesOf(tree, node) {
  const all = [];
  for (; node > 0; node = tree.parent[node]) all.push(frames[tree.frame[node]]);
  return all;
}

/** Puts amounts by stack on the tree. Those below zero are left out. @param {string} use @param {Tree} tree @param {Float64Array} amounts @returns {Weights} */
export function weigh(use, { parent, leaf }, amounts) {
  const [own, total] = ["own", "total"].map((name) => zeros(`${use} ${name}`, parent.length));
  for (let stack = 0; stack < amounts.length; stack++) if (amounts[stack] > 0) own[leaf[stack]] += amounts[stack];
  total.set(own);
  for (let node = parent.length - 1; node > 0; node--) total[parent[node]] += total[node];
  return { own, total };
}

/** The same by label. A recursion counts once. @param {Tree} tree @param {Weights} weights @returns {Weights} */
export function byFunction({ label, isOutermost }, weights) {
  const [own, total] = [new Float64Array(labels.length), new Float64Array(labels.length)];
  for (let node = 1; node < label.length; node++) {
    own[label[node]] += weights.own[node];
    if (isOutermost[node]) total[label[node]] += weights.total[node];
  }
  return { own, total };
}

/** The amount of the stacks that have any of some labels. @param {Tree} tree @param {Weights} weights @param {boolean[]} isWanted */
export function within({ parent, label }, { own }, isWanted) {
  const isWithin = new Uint8Array(parent.length);
  let sum = 0;
  for (let node = 1; node < parent.length; node++) {
    if (isWithin[parent[node]] || isWanted[label[node]]) {
      isWithin[node] = 1;
      sum += own[node];
    }
  }
  return sum;
}
