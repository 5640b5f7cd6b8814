// Unpacks the data that the page holds.

import { find } from "#page/dom.js";

/** @param {string} id */
function unpack(id) {
  const text = atob(find(id).textContent ?? "");
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw")));
}

/** Amounts may be large, and all other columns are indices. @param {Uint8Array} bytes @param {[name: string, length: number, isRising: boolean][]} lengths */
function readColumns(bytes, lengths) {
  /** @type {Map<string, Float64Array | Int32Array>} */
  const all = new Map();
  let at = 0;
  for (const [name, length, isRising] of lengths) {
    const values = /(blocks|bytes|lived)$/i.test(name) ? new Float64Array(length) : new Int32Array(length);
    for (let index = 0, before = 0; index < length; index++) {
      const isNegative = bytes[at] & 1;
      let value = (bytes[at] & 127) >> 1;
      for (let scale = 64; bytes[at++] > 127; scale *= 128) value += (bytes[at] & 127) * scale;
      values[index] = before + (isNegative ? -value - 1 : value);
      if (isRising) before = values[index];
    }
    all.set(name, values);
  }
  return all;
}

const [data, packed] = await Promise.all([unpack("data").json(), unpack("columns").arrayBuffer()]);
const columns = readColumns(new Uint8Array(packed), data.columns);

/** The columns whose names start with a prefix, by the rest of their names. @param {string} prefix @returns {any} */
export function columnsOf(prefix) {
  const own = [...columns].filter(([name]) => name.startsWith(`${prefix}.`));
  return Object.fromEntries(own.map(([name, values]) => [name.slice(prefix.length + 1), values]));
}

/** @type {Overview} */
export const overview = data.overview;
/** @type {Figures} */
export const figures = data.figures;
/** @type {Finding[]} */
export const findings = data.findings;
/** @type {string[]} */
export const labels = data.forest.labels;
/** @type {Frame[]} */
export const frames = data.forest.frames.map((/** @type {[number, number, number, number, string | null]} */ [label, file, line, kind, source]) => (
  { label, file: data.forest.files[file], line, isRuntime: kind % 2 === 1, isPython: kind > 1, source }
));
/** @type {Side} */
export const current = { cells: columnsOf("cells"), peaks: columnsOf("peaks") };
/** @type {Side} */
export const old = { cells: columnsOf("old.cells"), peaks: columnsOf("old.peaks") };

export const SPACES = ["heap", "mapped", "gpu", "python", "tensor", "calls"];
export const SPACE_NAMES = ["heap", "mapped address space", "GPU", "Python objects", "tensors", "time of calls"];
export const CALLS = SPACES.indexOf("calls");
export const STACKS = columnsOf("mixed").leaf.length;
export const PERIODS = figures.moments.length - 1;
export const hasPython = columns.has("python.leaf");
/** The spaces that have any cell. */
export const usedSpaces = [...SPACES.keys()].filter((space) => [current, old].some((side) => side.cells.space.includes(space)));
