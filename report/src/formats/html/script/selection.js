// Adds up the cells of a selection, by the rules of `inject-report`, and says which command gives the same.

import { zeros } from "#page/buffers.js";
import { CALLS, PERIODS, SPACES, STACKS, current, figures, old, overview } from "#page/data.js";
import { measuresOf } from "#page/words.js";

const { processes } = overview;
const ADDED = ["allocated", "count", "leaked", "short-lived", "held", "grew"];

/** @param {State} state */
export const isTimed = (state) => state.from > 0 || state.to < PERIODS;
/** @param {State} state */
export const hasEveryOwner = (state) => state.rank < 0 && state.process < 0;
/** @param {State} state @param {number} index */
export const hasProcess = (state, index) => (state.process < 0 || state.process === index) && (state.rank < 0 || state.rank === processes[index].rank);

/** Where the cells of a space, or else of a later one, begin. @param {Cells} cells @param {number} space */
function firstOfSpace(cells, space) {
  let [low, high] = [0, cells.space.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if (cells.space[middle] < space) low = middle + 1;
    else high = middle;
  }
  return low;
}

/**
 * Sums by group. `groups` has the group of each cell, and only those of the `owners`, and of the `space` if it is given, count.
 * The sums are valid until the next ones of the same `use`.
 * @param {string} use @param {Cells} cells @param {Int32Array} groups @param {number} length
 * @param {{from: number, to: number}} time @param {Uint8Array | null} owners @returns {Sums<Float64Array>}
 */
export function sum(use, cells, groups, length, { from, to }, owners, space = -1) {
  const all = ADDED.map((name) => zeros(`${use} ${name}`, length));
  const [allocated, count, leaked, shortLived, held, grew] = all;
  const { owner, born, period, blocks, bytes, goneBytes } = cells;
  const end = space < 0 ? groups.length : firstOfSpace(cells, space + 1);
  // A run of cells in one group is added up apart, which is several times quicker.
  for (let at = space < 0 ? 0 : firstOfSpace(cells, space); at < end; ) {
    const group = groups[at];
    let ownAllocated = 0, ownCount = 0, ownLeaked = 0, ownShortLived = 0, ownHeld = 0, ownGrew = 0;
    for (; at < end && groups[at] === group; at++) {
      if (period[at] >= to || (owners && !owners[owner[at]])) continue;
      const change = bytes[at] - goneBytes[at];
      ownHeld += change;
      if (period[at] >= from) ownGrew += change;
      if (born[at] < from) continue;
      ownAllocated += bytes[at];
      ownCount += blocks[at];
      ownLeaked += change;
      ownShortLived += cells.shortLived[at];
    }
    allocated[group] += ownAllocated;
    count[group] += ownCount;
    leaked[group] += ownLeaked;
    shortLived[group] += ownShortLived;
    held[group] += ownHeld;
    grew[group] += ownGrew;
  }
  // From the start on, the last two are the same as what is still held.
  return Object.fromEntries(ADDED.slice(0, from > 0 ? undefined : -2).map((name, index) => [name, all[index]]));
}

/** The same for the peak of a process. @param {Peaks} peaks @param {Int32Array} groups @param {number} length @param {number} process */
export function sumPeaks(peaks, groups, length, process, space = -1) {
  const sums = new Float64Array(length);
  for (let at = 0; at < groups.length; at++) {
    if (peaks.process[at] === process && (space < 0 || peaks.space[at] === space)) sums[groups[at]] += peaks.bytes[at];
  }
  return sums;
}

/** The process whose peak is the selection's, -1 for all, or null if the page does not have that peak. @param {State} state */
function processOfPeak(state) {
  const chosen = [...processes.keys()].filter((index) => hasProcess(state, index));
  if (isTimed(state) || state.thread >= 0) return null;
  return chosen.length === processes.length ? -1 : chosen.length === 1 ? chosen[0] : null;
}

/** @param {State} state @returns {Selected} */
export function select(state) {
  const has = (/** @type {[number, number | null]} */ [process, tid]) => hasProcess(state, process) && (state.thread < 0 || state.thread === tid);
  const owners = Uint8Array.from(figures.owners, (owner) => Number(has(owner)));
  const { cells, peaks } = current;
  const space = SPACES.indexOf(state.space);
  const bySpace = sum("spaces", cells, cells.space, SPACES.length, state, owners);
  const stacks = sum("stacks", cells, cells.stack, STACKS, state, owners, space);
  const process = processOfPeak(state);
  if (process !== null) {
    bySpace.peak = sumPeaks(peaks, peaks.space, SPACES.length, process);
    stacks.peak = sumPeaks(peaks, peaks.stack, STACKS, process, space);
  }
  const lacksCalls = isTimed(state) && !figures.hasTimedCalls;
  const totals = SPACES.map((_, index) => Object.fromEntries(Object.entries(index === CALLS && lacksCalls ? {} : bySpace).map(([name, all]) => [name, all?.[index]])));
  const isCompared = overview.isCompared && state.compare === 1 && !isTimed(state) && hasEveryOwner(state);
  if (overview.isSampled) delete stacks["short-lived"];
  const known = Object.keys(measuresOf(state.space)).filter((name) => stacks[name]);
  const measure = known.includes(state.measure) ? state.measure : known[0];
  const before = () => measure === "peak"
    ? sumPeaks(old.peaks, old.peaks.stack, STACKS, -1, space)
    : (sum("old", old.cells, old.cells.stack, STACKS, state, null, space)[measure] ?? null);
  return { state, owners, totals, stacks: space === CALLS && lacksCalls ? {} : stacks, measure, old: isCompared ? before() : null };
}

/** @param {number} ns */
function argument(ns) {
  const [unit, length] = Object.entries({ s: 1e9, ms: 1e6, us: 1e3, ns: 1 }).find(([, length]) => ns % length === 0) ?? ["ns", 1];
  return `${ns / length}${unit}`;
}

/** The command whose figures are those of the selection. @param {State} state */
export function command(state) {
  const process = processes[state.process];
  const rank = process?.rank ?? state.rank;
  const givenFrom = parseInt(new Map(overview.filters).get("--from") ?? "0");
  /** @type {[string, string | false][]} */
  const own = [
    ["--rank", rank >= 0 && `${rank}`],
    // Ended processes that are counted together have only their program's name.
    process && !process.pid ? ["--process", `'${process.command.replaceAll("'", "'\\''")}'`] : ["--pid", Boolean(process) && `${process.pid}`],
    ["--thread", state.thread >= 0 && `${state.thread}`],
    ["--from", state.from > 0 && figures.moments[state.from] > givenFrom && argument(figures.moments[state.from])],
    ["--to", state.to < PERIODS && argument(figures.moments[state.to] - 1)],
  ];
  const added = own.filter(([, value]) => value);
  const given = overview.filters.filter(([flag]) => !added.some(([other]) => other === flag));
  return ["inject-report", overview.trace, ...given.flat(), ...added.flat()].join(" ");
}
