// Makes the boxes of a flame graph, as far as those are wide enough to draw.

import { ROOT, rootOf, split, weigher } from "#page/branches.js";

export const SMALLER = -2;

/** @typedef {{tree: Tree, isBottomUp: boolean, weights: Weights, old: Weights | null}} Graph */

/** The amounts that a branch's `sources` refer to. @param {Graph} graph @param {Weights} weights */
export const amountsIn = (graph, weights) => (graph.isBottomUp ? weights.own : weights.total);

/**
 * The boxes from the root to the one that `focus` leads to, if it leads that far. That one has its descendants, down to one of its `parts`.
 * @param {Graph} graph @param {number[]} focus @param {number} parts
 */
export function merge({ tree, isBottomUp, weights, old }, focus, parts) {
  const valueOf = weigher(weights);
  const oldOf = old ? weigher(old) : () => 0;
  /** @param {Flame} flame */
  const width = (flame) => flame.value + flame.old;
  /** @param {Flame} flame @returns {Flame[]} */
  const childrenOf = ({ branch, path }) => split(tree, branch).filter((child) => valueOf(child) || oldOf(child)).map((child) => (
    { label: child.label, path: [...path, child.label], branch: child, value: valueOf(child), old: oldOf(child), children: [] }
  ));
  /** @type {Flame[]} */
  const line = [{ label: ROOT, path: [], branch: rootOf(tree, isBottomUp), value: weights.total[0], old: old?.total[0] ?? 0, children: [] }];
  for (const next of focus) {
    const child = childrenOf(line[line.length - 1]).find(({ label }) => label === next);
    if (!child) break;
    line.push(child);
  }
  const top = line[line.length - 1];
  const least = width(top) / parts;
  for (const pending = [top]; pending.length; ) {
    const flame = /** @type {Flame} */ (pending.pop());
    /** @type {Flame} */
    const smaller = { label: SMALLER, path: [...flame.path, SMALLER], branch: flame.branch, value: 0, old: 0, children: [] };
    for (const child of childrenOf(flame)) {
      if (width(child) >= least) {
        flame.children.push(child);
      } else {
        smaller.value += child.value;
        smaller.old += child.old;
      }
    }
    flame.children.sort((one, other) => width(other) - width(one));
    pending.push(...flame.children);
    if (width(smaller) >= least) flame.children.push(smaller);
  }
  return line;
}
