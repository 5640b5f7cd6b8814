// The tables of traced calls.

import { CALLS, PERIODS, STACKS, current, figures, labels, overview } from "#page/data.js";
import { link, make } from "#page/dom.js";
import { hasEveryOwner, hasProcess, isTimed, sum } from "#page/selection.js";
import { drawTable } from "#page/table.js";
import { selectTime } from "#page/timeline.js";
import { count, shortened, time } from "#page/words.js";

/** @typedef {Overview["functions"][number]} Usage */

/** The calls and the own time of each function in a selection. @param {Selected} selected @param {Tree} tree @returns {Usage[]} */
function usageIn({ state, owners }, tree) {
  if (!overview.functions.length || (isTimed(state) && !figures.hasTimedCalls)) return [];
  const sums = sum("calls", current.cells, current.cells.stack, STACKS, state, owners, CALLS);
  const [calls, own] = [new Float64Array(labels.length), new Float64Array(labels.length)];
  tree.leaf.forEach((node, stack) => {
    calls[tree.label[node]] += sums.count?.[stack] ?? 0;
    own[tree.label[node]] += sums.allocated?.[stack] ?? 0;
  });
  const used = [...labels.keys()].filter((label) => calls[label] || own[label]);
  return used.map((label) => /** @type {any} */ ({ name: labels[label], calls: calls[label], self_ns: own[label] }));
}

/** @param {Invocation} call */
const invocation = ({ name, args }) => shortened(name) + (args ? `(${args.map((one) => `${one.name}=${JSON.stringify(one.value)}`).join(", ")})` : "");

/** @param {State} state */
function drawSlowest(state) {
  const { moments } = figures;
  /** @param {SlowCall} call */
  const isSelected = ({ pid, rank, tid, time_ns }) =>
    overview.processes.some((process, index) => (hasEveryOwner(state) || (process.pid === pid && process.rank === rank)) && hasProcess(state, index))
    && (state.thread < 0 || state.thread === tid) && time_ns >= moments[state.from] && (time_ns < moments[state.to] || state.to === PERIODS);
  /** @type {Column<SlowCall>[]} */
  const columns = [
    { heading: "call", isWide: true, value: invocation, cell: (call) => link(invocation(call), () => selectTime(call.time_ns, call.time_ns + call.duration_ns), call.name) },
    { heading: "duration", show: time, value: (call) => call.duration_ns },
    { heading: "off CPU", show: time, value: (call) => call.off_cpu_ns },
    { heading: "median", show: time, value: (call) => call.p50_ns },
    { heading: "thread", show: String, value: (call) => call.tid },
    { heading: "from", isWide: true, value: (call) => call.callers.map(invocation).join(", from ") },
    { heading: "replay", isWide: true, value: (call) => call.replay, cell: (call) => make("code", {}, call.replay) },
  ];
  drawTable("slowest", "Slowest calls", columns, overview.slowest.filter(isSelected));
}

/** @param {Selected} selected @param {Tree} tree */
export function drawCalls(selected, tree) {
  const isWhole = hasEveryOwner(selected.state) && !isTimed(selected.state);
  const ofWhole = Object.entries({ total: "total_ns", "off CPU": "off_cpu_ns", median: "p50_ns", p99: "p99_ns", longest: "max_ns" });
  /** @type {Column<Usage>[]} */
  const columns = [
    { heading: "function", isWide: true, value: (row) => row.name, cell: (row) => make("span", { title: row.name }, shortened(row.name, 3)) },
    { heading: "calls", show: count, adds: true, value: (row) => row.calls },
    { heading: "own time", show: time, adds: true, value: (row) => row.self_ns },
    ...ofWhole.filter(() => isWhole).map(([heading, key]) => ({ heading, show: time, value: (/** @type {Usage} */ row) => row[key] })),
  ];
  drawTable("calls", "Calls", columns, isWhole ? overview.functions : usageIn(selected, tree), "own time");
  drawSlowest(selected.state);
}
