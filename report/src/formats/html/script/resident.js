// Where a process's RSS is.

import { frames, overview } from "#page/data.js";
import { COLOURS, find, link, make, swatch } from "#page/dom.js";
import { hasProcess } from "#page/selection.js";
import { openStack } from "#page/stack.js";
import { drawTable } from "#page/table.js";
import { place, share, size, time } from "#page/words.js";

/** @typedef {{name: string, bytes: number, isResident: boolean, cell: Node}} Row */

/** It is that of the largest of the selected processes. @param {State} state @param {Tree} tree */
export function drawResident(state, tree) {
  const read = overview.processes.filter((process, index) => process.resident && hasProcess(state, index));
  const process = read.reduce((most, one) => ((one.peakResident ?? 0) > (most.peakResident ?? 0) ? one : most), read[0]);
  find("resident").hidden = !process;
  if (!process?.resident) return;
  const { parts, mappings, untouched, bytes: whole, time: ns } = process.resident;
  /** @param {string} before @param {boolean} isResident @returns {(row: [number, number]) => Row} */
  const byStack = (before, isResident) => ([stack, bytes]) => {
    const name = place(frames[tree.blamed[tree.leaf[stack]]]);
    return { name: before + name, bytes, isResident, cell: make("small", {}, before, link(name, () => openStack(stack, { space: "mapped" }))) };
  };
  const rows = parts.flatMap(([name, bytes], index) => {
    const own = { name, bytes, isResident: true, cell: make("span", {}, swatch(COLOURS[index]), name) };
    return bytes ? [own, ...(name.endsWith("own mappings") ? mappings.map(byStack("mapped by ", true)) : [])] : [];
  });
  /** @type {Column<Row>[]} */
  const columns = [
    { heading: "part", isWide: true, value: (row) => row.name, cell: (row) => row.cell },
    { heading: "size", show: size, value: (row) => row.bytes },
    { heading: "share", show: (part) => share(part, 1), value: (row) => (row.isResident ? row.bytes / whole : null) },
  ];
  const title = `RSS of process ${process.pid}: ${size(whole)}, after ${time(ns)}`;
  drawTable("resident", title, columns, [...rows, ...untouched.map(byStack("reserved and not resident: ", false))]);
  const bar = parts.map(([title, bytes], index) => make("div", { title, style: `flex: ${bytes}; background: ${COLOURS[index]}` }));
  find("resident").querySelector(".parts")?.remove();
  find("resident").lastElementChild?.before(make("div", { className: "parts" }, ...bar));
}
