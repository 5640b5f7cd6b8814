// How amounts and names are shown.

import { labels } from "#page/data.js";

/** @param {number} value @param {number} base @param {string[]} units */
function scaled(value, base, units) {
  const power = Math.min(Math.max(Math.floor(Math.log(Math.abs(value)) / Math.log(base) + 1e-9), 0), units.length - 1);
  return `${(value / base ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}

const TIME_UNITS = ["ns", "µs", "ms", "s"];
const NUMBERS = new Intl.NumberFormat("en");

/** @param {number} bytes */
export const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
/** @param {number} ns */
export const time = (ns) => scaled(ns, 1000, TIME_UNITS);
/** @param {number} value */
export const count = (value) => NUMBERS.format(value);
/** @param {number} value @param {string} noun */
export const counted = (value, noun, plural = `${noun}s`) => `${count(value)} ${value === 1 ? noun : plural}`;
/** @param {(value: number) => string} show */
export const signed = (show) => (/** @type {number} */ value) => (value > 0 ? "+" : "") + show(value);
/** @param {number} part @param {number} whole */
export const share = (part, whole) => `${((100 * part) / (whole || 1)).toFixed(1)}%`;

/** A time with enough digits to tell it from one that is a `step` away. @param {number} ns @param {number} step */
export function moment(ns, step, latest = ns) {
  const power = Math.min(Math.max(Math.floor(Math.log10(latest) / 3), 0), 3);
  const digits = Math.min(Math.max(Math.ceil(3 * power - Math.log10(step || 1) - 1e-9), 0), 9);
  return `${Number((ns / 1000 ** power).toFixed(digits + 1))} ${TIME_UNITS[power]}`;
}

/** Each measure's name, and how its amounts are shown. @param {string} space @returns {Record<string, [string, (value: number) => string]>} */
export const measuresOf = (space) => space === "calls" ? { allocated: ["own time", time], count: ["calls", count] } : {
  leaked: ["still held", size], held: ["held, with older blocks", size], grew: ["grew", signed(size)], peak: ["at the peak", size],
  allocated: ["allocated", size], count: ["allocations", count], "short-lived": ["short-lived", count],
};

/** The parts of a C++ or Rust path, without template arguments, parameters and the type of the result. @param {string} name */
function pathOf(name) {
  // An operator's brackets are its name, and `<Type as Trait>` stands for the type.
  const [, before, operator = ""] = name.match(/^(.*?)(\boperator(?:\(\)|[^\w\s(]+|\s[^(]+)|$)/s) ?? [];
  let rest = before.replaceAll("(anonymous namespace)::", "").replaceAll("->", "");
  const implementer = rest.match(/^<(?:&|mut |dyn )*([\w:]+)/)?.[1] ?? "";
  for (let last = ""; last !== rest; ) [last, rest] = [rest, rest.replace(/<[^<>()]*>|\([^<>()]*\)/g, "")];
  const words = (implementer + rest).replace(/ (const|volatile|&+)\b| \[clone .*/g, "").replace(/\{[^{}]*\}+/g, (part) => part.replaceAll(" ", "\u00a0"));
  return ((words.trimEnd().split(" ").at(-1) ?? "") + operator).split("::").filter(Boolean);
}

/** A name without what only lengthens it, and with at most so many `parts` of its path. @param {string} name */
export function shortened(name, parts = 2) {
  return name.includes("::") || /^[\w ]+(<.*>)?\(.*\)$/.test(name) && !/ \(.*:\d+\)$/.test(name) ? pathOf(name).slice(-parts).join("::") || name : name;
}

/** @param {Frame} frame */
export const fileAndLine = (frame, isWhole = false) => (isWhole ? frame.file : frame.file.split("/").at(-1)) + (frame.line ? `:${frame.line}` : "");

/** A frame's function and line, in a few words. @param {Frame} frame */
export function place(frame) {
  const name = shortened(labels[frame.label]);
  return frame.line && !name.endsWith(`:${frame.line})`) ? `${name} (${fileAndLine(frame)})` : name;
}

/** A colour that a function keeps wherever it is drawn. @param {Frame} frame */
export function colourOf(frame) {
  const shade = [...labels[frame.label].slice(0, 60)].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 40, 7);
  return frame.isRuntime ? "var(--runtime)" : frame.isPython ? `hsl(${125 + shade} 55% 70%)` : `hsl(${12 + shade} 92% 72%)`;
}
