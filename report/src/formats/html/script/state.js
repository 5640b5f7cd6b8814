// Keeps what is selected and shown in the URL, so that it can be sent on and Back works.

import { PERIODS, SPACES, STACKS, current, figures, findings, hasPython, overview, usedSpaces } from "#page/data.js";

const { start, processes } = overview;
const finding = findings.find((one) => one.space);
const firstSpace = [start.space, finding?.space].find((name) => name && usedSpaces.includes(SPACES.indexOf(name)));

/** Whether much of a space's peak is still held at the end. @param {number} space */
function isKept(space) {
  const { cells, peaks } = current;
  const held = cells.bytes.reduce((sum, bytes, at) => (cells.space[at] === space ? sum + bytes - cells.goneBytes[at] : sum), 0);
  return 2 * held > peaks.bytes.reduce((sum, bytes, at) => (peaks.space[at] === space && peaks.process[at] < 0 ? sum + bytes : sum), 0);
}

const space = firstSpace ?? SPACES[usedSpaces[0] ?? 0];
/** @type {State} */
const FIRST = {
  from: 0, to: PERIODS, rank: -1, process: -1, thread: -1, stack: -1, zoom: 0, compare: Number(overview.isCompared),
  space, measure: start.measure ?? (isKept(SPACES.indexOf(space)) ? "leaked" : "peak"),
  direction: start.direction, frames: hasPython ? start.frames : "mixed", search: "", focus: "",
};

export const WHOLE = { from: 0, to: PERIODS, rank: -1, process: -1, thread: -1, zoom: 0 };

/** Whether a value from the URL is one that this page has. @type {Record<string, (value: any) => boolean>} */
const CHECKS = {
  from: (from) => from >= 0 && from < PERIODS,
  to: (to) => to > 0 && to <= PERIODS,
  rank: (rank) => processes.some((process) => process.rank === rank),
  process: (process) => figures.hasProcesses && process in processes,
  stack: (stack) => stack >= 0 && stack < STACKS,
  space: (name) => usedSpaces.includes(SPACES.indexOf(name)),
  frames: (name) => hasPython && ["mixed", "python", "native"].includes(name),
  direction: (name) => ["top-down", "bottom-up"].includes(name),
};

/** @returns {State} */
export function read() {
  const given = new URLSearchParams(location.hash.slice(1));
  const entries = Object.entries(FIRST).map(([key, usual]) => {
    const value = typeof usual === "number" ? parseInt(given.get(key) ?? "") : given.get(key);
    return [key, value !== null && !Number.isNaN(value) && (CHECKS[key]?.(value) ?? true) ? value : usual];
  });
  const state = Object.fromEntries(entries);
  const hasThread = figures.owners.some(([process, tid]) => process === state.process && tid === state.thread);
  return { ...state, to: Math.max(state.to, state.from + 1), thread: hasThread ? state.thread : -1 };
}

/** Changes the state. A step that `isPassing`, such as one letter of a search, is not one for Back. @param {Partial<State>} change */
export function update(change, isPassing = false) {
  const usual = new Map(Object.entries(FIRST));
  const unusual = Object.entries({ ...read(), ...change }).filter(([key, value]) => value !== usual.get(key));
  const hash = new URLSearchParams(unusual.map(([key, value]) => [key, String(value)])).toString();
  if (hash === location.hash.slice(1)) return;
  history[isPassing ? "replaceState" : "pushState"](null, "", `#${hash}`);
  dispatchEvent(new Event("hashchange"));
}
