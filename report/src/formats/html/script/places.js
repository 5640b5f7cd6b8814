// The tables of the lines and the functions that the selection is put down to.

import { frames, labels } from "#page/data.js";
import { link, make } from "#page/dom.js";
import { openStack } from "#page/stack.js";
import { update } from "#page/state.js";
import { drawTable } from "#page/table.js";
import { byFunction } from "#page/tree.js";
import { fileAndLine, measuresOf, place, shortened, signed } from "#page/words.js";

/** @param {Int32Array} frameOf @param {Float64Array} amounts */
function byFrame(frameOf, amounts) {
  const sums = new Float64Array(frames.length);
  for (let stack = 0; stack < amounts.length; stack++) sums[frameOf[stack]] += amounts[stack];
  return sums;
}

/** @param {Selected} selected @param {Tree} tree */
export function drawLines({ state, stacks, measure }, { blamedOf: frameOf }) {
  const measures = Object.entries(measuresOf(state.space)).filter(([key]) => stacks[key] && state.space !== "calls");
  const sums = measures.map(([key]) => byFrame(frameOf, stacks[key] ?? new Float64Array()));
  /** @param {number} frame */
  const openLargest = (frame) => {
    const [amounts, counts] = [stacks[measure] ?? [], stacks.count ?? []];
    const own = [...frameOf.keys()].filter((stack) => frameOf[stack] === frame);
    openStack(own.reduce((best, stack) => ((amounts[stack] - amounts[best] || counts[stack] - counts[best]) > 0 ? stack : best)));
  };
  /** @type {Column<number>[]} */
  const columns = [
    {
      heading: "line", isWide: true, value: (frame) => `${labels[frames[frame].label]} ${fileAndLine(frames[frame], true)}`,
      cell: (frame) => make("div", {}, link(place(frames[frame]), () => openLargest(frame), labels[frames[frame].label]), frames[frame].source && make("code", {}, frames[frame].source)),
    },
    ...measures.map(([, [heading, show]], index) => ({ heading, show, adds: true, value: (/** @type {number} */ frame) => sums[index][frame] })),
  ];
  const rows = [...frames.keys()].filter((frame) => sums.some((all) => all[frame]));
  drawTable("lines", "Lines that allocate", columns, rows, measuresOf(state.space)[measure][0]);
}

/** @param {Selected} selected @param {import("#page/merge.js").Graph} graph */
export function drawFunctions({ state, measure }, graph) {
  const [name, show] = measuresOf(state.space)[measure];
  const { own, total } = byFunction(graph.tree, graph.weights);
  const old = graph.old && byFunction(graph.tree, graph.old).total;
  /** @type {Column<number>[]} */
  const columns = [
    { heading: "function", isWide: true, value: (label) => labels[label], cell: (label) => link(shortened(labels[label], 3), () => update({ search: labels[label] }), labels[label]) },
    { heading: "itself", show, adds: true, value: (label) => own[label] },
    { heading: "with its callees", show, value: (label) => total[label] },
  ];
  if (old) columns.push({ heading: "in the old trace", show, value: (label) => old[label] }, { heading: "change", show: signed(show), value: (label) => total[label] - old[label] });
  const rows = [...labels.keys()].filter((label) => total[label] || old?.[label]);
  drawTable("functions", `Functions, by ${name.startsWith("own") ? "time" : `"${name}"`}`, columns, rows, old ? "change" : "with its callees");
}
