// The tables of ranks, processes and threads. Each row leads to its own selection.

import { threadName } from "#page/controls.js";
import { CALLS, SPACES, current, figures, overview } from "#page/data.js";
import { link, make } from "#page/dom.js";
import { hasProcess, sum } from "#page/selection.js";
import { update } from "#page/state.js";
import { drawTable } from "#page/table.js";
import { measuresOf, size, time } from "#page/words.js";

const { processes, job } = overview;
const { owners } = figures;

/** @param {number} rank */
const chooseRank = (rank) => update({ rank, process: -1, thread: -1 });

export function drawRanks() {
  const keys = overview.rankFigures.filter(([, key]) => job?.spreads[key].maximum);
  const ranks = job?.ranks ?? [];
  const showOf = (/** @type {string} */ key) => (key.endsWith("_ns") ? time : size);
  const rows = job ? keys.map(([heading, key]) => ({ heading, key, ...job.spreads[key] })) : [];
  /** @typedef {typeof rows[number]} Row */
  /** @param {Row} row */
  const bars = ({ key, maximum, outlier_rank }) => make("div", { className: "bars" }, ...ranks.map((one) => make("div", {
    className: one.rank === outlier_rank ? "outlier" : "", style: `height: ${(100 * one[key]) / maximum}%`,
    title: `rank ${one.rank}: ${showOf(key)(one[key])}`, onclick: () => chooseRank(one.rank),
  })));
  /** @param {Row} row */
  const outlier = ({ outlier_rank: rank }) => (rank === null ? make("span", {}, "all are equal") : link(`rank ${rank}`, () => chooseRank(rank)));
  /** @type {Column<Row>[]} */
  const columns = [
    { heading: "figure", value: (row) => row.heading },
    .../** @type {const} */ (["minimum", "median", "maximum"]).map((heading) => (
      { heading, show: String, value: (/** @type {Row} */ row) => row[heading], cell: (/** @type {Row} */ row) => make("span", {}, showOf(row.key)(row[heading])) }
    )),
    { heading: "outlier", value: (row) => row.outlier_rank, cell: outlier },
    { heading: "by rank", value: () => "", cell: bars },
  ];
  drawTable("spread", "Spread of the ranks, over the whole run", columns, rows);
  /** @type {Column<typeof ranks[number]>[]} */
  const ofRank = [
    { heading: "rank", show: String, value: (one) => one.rank, cell: (one) => link(`${one.rank}`, () => chooseRank(one.rank)) },
    { heading: "host", value: (one) => one.host },
    ...keys.map(([heading, key]) => ({ heading, show: showOf(key), value: (/** @type {Record<string, number>} */ one) => one[key] })),
  ];
  drawTable("ranks", "Ranks, over the whole run", ofRank, ranks, keys[0]?.[0]);
}

/** @param {Selected} selected */
export function drawProcesses({ state, stacks }) {
  const space = SPACES.indexOf(state.space);
  const byOwner = sum("owners", current.cells, current.cells.owner, owners.length, state, null, space);
  const isKnown = figures.hasProcesses && (space === CALLS || overview.recorded[space]);
  const measures = Object.entries(measuresOf(state.space)).filter(([key]) => isKnown && stacks[key] && byOwner[key] && key !== "short-lived");
  /** @param {(all: Float64Array) => Float64Array} regroup @returns {Column<number>[]} */
  const amounts = (regroup) => measures.map(([key, [heading, show]]) => {
    const all = regroup(byOwner[key] ?? new Float64Array());
    return { heading, show, adds: true, value: (row) => all[row] };
  });
  /** @param {Float64Array} all */
  const byProcess = (all) => {
    const sums = new Float64Array(processes.length);
    owners.forEach(([process], owner) => (sums[process] += all[owner]));
    return sums;
  };
  const usual = measuresOf(state.space).allocated[0];
  /** @type {Column<number>[]} */
  const ofProcess = [
    { heading: "command", isWide: true, value: (index) => processes[index].command, cell: (process) => link(processes[process].command.slice(0, 200), () => update({ process, thread: -1 })) },
    { heading: "pid", show: String, value: (index) => processes[index].pid || null },
    ...(job ? [{ heading: "rank", show: String, value: (/** @type {number} */ index) => processes[index].rank }] : []),
    { heading: "ended", value: (index) => processes[index].ending },
    ...amounts(byProcess),
    { heading: "highest RSS", show: size, value: (index) => processes[index].peakResident },
  ];
  drawTable("processes", "Processes", ofProcess, [...processes.keys()].filter((index) => hasProcess({ ...state, process: -1 }, index)), usual);

  /** @param {number} owner */
  const choose = (owner) => {
    const [process, thread] = owners[owner];
    return thread === null ? make("span", {}, threadName(process, thread)) : link(threadName(process, thread), () => update({ process, thread }));
  };
  /** @type {Column<number>[]} */
  const ofThread = [
    { heading: "thread", value: (owner) => threadName(...owners[owner]), cell: choose },
    { heading: "pid", show: String, value: (owner) => processes[owners[owner][0]].pid },
    ...amounts((all) => all),
  ];
  const threads = [...owners.keys()].filter((owner) => hasProcess(state, owners[owner][0]));
  const hasSeveral = new Set(threads.map((owner) => owners[owner][0])).size < threads.length;
  drawTable("threads", "Threads", ofThread, hasSeveral ? threads : [], usual);
}
