// A table that sorts, filters and copies. The rows that it does not show are summed in its last.

import { copier, find, link, make, refill } from "#page/dom.js";
import { counted } from "#page/words.js";

const FIRST_ROWS = 25;

/** @typedef {{heading: string | null, isReversed: boolean, shown: number, title: Node, filter: HTMLInputElement, area: Element, fill: () => void, text: () => string}} View */
/** What the user has chosen for each table, which outlasts its rows. @type {Map<string, View>} */
const views = new Map();

/** @param {string} id */
function viewOf(id) {
  const filter = /** @type {HTMLInputElement} */ (make("input", { type: "search", placeholder: "Filter", ariaLabel: `Filter ${id}`, oninput: () => view.fill() }));
  /** @type {View} */
  const view = { heading: null, isReversed: false, shown: FIRST_ROWS, title: make("h2"), filter, area: make("div", { className: "scroll" }), fill() {}, text: () => "" };
  find(id).append(make("div", { className: "bar" }, view.title, filter, copier(() => view.text())), view.area);
  views.set(id, view);
  return view;
}

/** @template Row @param {Column<Row>[]} columns @param {Row[]} rows @param {View} view @param {string} [heading] */
function arranged(columns, rows, view, heading) {
  const term = view.filter.value.trim().toLowerCase();
  const matches = (/** @type {Row} */ row) => columns.some(({ value, adds }) => !adds && `${value(row) ?? ""}`.toLowerCase().includes(term));
  const kept = term ? rows.filter(matches) : rows;
  const column = columns.find((one) => one.heading === heading);
  if (!column) return kept;
  const keyed = kept.map((row) => ({ row, key: column.value(row) }));
  keyed.sort((one, other) => (column.show ? Number(other.key) - Number(one.key) : `${one.key}`.localeCompare(`${other.key}`)));
  return (view.isReversed ? keyed.reverse() : keyed).map(({ row }) => row);
}

/**
 * Draws a table into a section, or hides that if there are no rows. It is sorted by the `usual` heading until another is clicked.
 * @template Row @param {string} id @param {string} title @param {Column<Row>[]} columns @param {Row[]} rows @param {string} [usual]
 */
export function drawTable(id, title, columns, rows, usual) {
  const view = views.get(id) ?? viewOf(id);
  const sortedBy = () => (columns.some((column) => column.heading === view.heading) ? (view.heading ?? usual) : usual);
  /** @param {Column<Row>} column */
  const style = ({ show, isWide }) => ({ className: show ? "number" : isWide ? "wide" : "" });
  /** @param {Column<Row>} column @param {Row} row */
  const cell = (column, row) => {
    const value = column.value(row) ?? null;
    return make("td", style(column), column.cell?.(row) ?? (value === null ? "" : (column.show?.(Number(value)) ?? `${value}`)));
  };
  /** @param {Column<Row>} column */
  const heading = (column) => {
    const isSorted = column.heading === sortedBy();
    const sort = () => {
      Object.assign(view, { heading: column.heading, isReversed: isSorted && !view.isReversed });
      view.fill();
    };
    const ariaSort = isSorted ? (Boolean(column.show) !== view.isReversed ? "descending" : "ascending") : null;
    return make("th", { className: column.show ? "number" : "", ariaSort }, link(column.heading, sort));
  };
  /** @param {Row[]} rest */
  const footer = (rest) => {
    const more = () => {
      view.shown *= 4;
      view.fill();
    };
    /** @param {Column<Row>} column */
    const total = ({ adds, show, value }) => (adds && show ? show(rest.reduce((sum, row) => sum + Number(value(row)), 0)) : "");
    const cells = columns.map((column, index) => make("td", style(column), index ? total(column) : link(`and ${counted(rest.length, "more row")}`, more)));
    return make("tfoot", {}, make("tr", {}, ...cells));
  };
  view.fill = () => {
    const all = arranged(columns, rows, view, sortedBy());
    const body = all.slice(0, view.shown).map((row) => make("tr", {}, ...columns.map((column) => cell(column, row))));
    const head = make("thead", {}, make("tr", {}, ...columns.map(heading)));
    refill(view.area, [make("table", {}, head, make("tbody", {}, ...body), all.length > view.shown && footer(all.slice(view.shown)))]);
  };
  view.text = () => {
    const body = arranged(columns, rows, view, sortedBy()).map((row) => columns.map(({ value }) => `${value(row) ?? ""}`.replace(/[\t\r\n]/g, " ")));
    return [columns.map((column) => column.heading), ...body].map((cells) => `${cells.join("\t")}\n`).join("");
  };
  view.title.textContent = title;
  find(id).hidden = !rows.length;
  view.fill();
}
