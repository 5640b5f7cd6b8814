// Draws the page from its data. Every name reaches it as a text node.

/** @typedef {{name: string, where: string, isRuntime: boolean, value: number, children: Flame[], byName: Map<string, Flame>}} Flame */
/** @typedef {[heading: string, show?: (value: number) => string]} Column */

const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#8b5cf6", "#64748b", "#ec4899", "#06b6d4", "#ef4444"];
const MAX_ROWS = 2000;

/** @param {string} id */
const find = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));
const { summary, flames, frames: frameNames, rssParts, rankFigures, showsTime } = JSON.parse(find("data").textContent ?? "");

/** @param {string} tag @param {object} properties @param {...(Node | string)} children */
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** @param {number} value @param {number} base @param {string[]} units */
function scaled(value, base, units) {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), units.length - 1);
  return `${(value / base ** power).toFixed(power ? 1 : 0)} ${units[power]}`;
}
/** @param {number} bytes */
const size = (bytes) => scaled(bytes, 1024, ["B", "KiB", "MiB", "GiB", "TiB"]);
/** @param {number} ns */
const time = (ns) => scaled(ns, 1000, ["ns", "µs", "ms", "s"]);
/** @param {number} value */
const count = (value) => value.toLocaleString("en");

/** Adds a table that sorts by the heading that is clicked. @param {string} id @param {Column[]} columns @param {any[][]} rows */
function table(id, columns, rows) {
  const body = make("tbody", {});
  /** @param {number} index */
  const style = (index) => ({ className: columns[index][1] ? "number" : "" });
  /** @param {any} value @param {number} index */
  const cell = (value, index) => make("td", style(index), value === null ? "" : (columns[index][1]?.(value) ?? value));
  const fill = () => body.replaceChildren(...rows.slice(0, MAX_ROWS).map((row) => make("tr", {}, ...row.map(cell))));
  /** @param {number} index */
  const sort = (index) => () => {
    rows.sort((one, other) => (columns[index][1] ? other[index] - one[index] : `${one[index]}`.localeCompare(other[index])));
    fill();
  };
  const headings = columns.map(([heading], index) => make("th", { ...style(index), onclick: sort(index) }, heading));
  const head = make("thead", { hidden: !columns[0][0] }, make("tr", {}, ...headings));
  find(id).append(make("div", { className: "scroll" }, make("table", { className: "rows" }, head, body)));
  find(id).hidden = !rows.length;
  fill();
}

function drawTotals() {
  const { processes, heap, mapped, gpu, python, tensor } = summary;
  document.title = find("command").textContent = processes[0]?.command.join(" ") ?? "inject";
  const all = processes.reduce((/** @type {number} */ sum, /** @type {any} */ one) => sum + one.count, 0);
  find("extent").textContent = `${count(all)} process${all === 1 ? "" : "es"}, ${time(summary.duration_ns)}${summary.running ? " so far, and still running" : ""}`;
  const notes = [!summary.complete && !summary.running && "This trace is incomplete.", ...summary.warnings.slice(0, 20)];
  notes.push(summary.sample_bytes && `The heap's figures are estimates, from one sample in about every ${size(summary.sample_bytes)}.`);
  find("warnings").append(...notes.filter(Boolean).map((note) => make("li", {}, note)));
  const cards = [
    ["Heap peak", size(heap.peak_bytes), `${count(heap.allocations)} allocations`],
    ["Heap still held", size(heap.leaked_bytes), `in ${count(heap.leaked_blocks)} blocks`],
    ["Mapped peak", size(mapped.peak_bytes), `${size(mapped.leaked_bytes)} still held`],
    ...gpu.devices.map((/** @type {any} */ place) => [`GPU ${place.space} ${place.device ?? ""} peak`, size(place.peak_bytes), `${size(place.leaked_bytes)} still held`]),
    ...(python ? [["Python objects peak", size(python.peak_bytes), `${size(python.leaked_bytes)} still held`]] : []),
    ...(tensor?.devices ?? []).map((/** @type {any} */ place) => [`Tensors on ${place.device_type} ${place.device ?? ""} peak`, size(place.peak_bytes), place.peak_reserved_bytes === null ? `${size(place.leaked_bytes)} still held` : `of ${size(place.peak_reserved_bytes)} reserved`]),
    ["RSS peak", size(Math.max(0, ...summary.timeline.rows.map((/** @type {number[]} */ row) => row[4]))), "as the kernel has it"],
  ];
  find("cards").append(...cards.map(([name, value, note]) => make("div", {}, make("small", {}, name), make("b", {}, value), make("small", {}, note))));
}

/** A stack's Python frames, if it has any. @param {any[]} stack */
const pythonOrAll = (stack) => (stack.some((frame) => frame.language) ? stack.filter((frame) => frame.language) : stack);

function drawResident() {
  const process = summary.processes.filter((/** @type {any} */ one) => one.rss).sort((/** @type {any} */ one, /** @type {any} */ other) => other.rss_peak_bytes - one.rss_peak_bytes)[0];
  find("rss").hidden = !process;
  if (!process) return;
  const rss = process.rss_highest?.bytes > process.rss.bytes * 1.25 ? process.rss_highest : process.rss;
  find("rss-note").textContent = `${size(rss.bytes)} in process ${process.pid}, after ${time(rss.time_ns)}`;
  /** @param {string} before @returns {(row: any) => any[]} */
  const byStack = (before) => (row) => [make("small", {}, before + (pythonOrAll(row.stack).slice(0, 2).map((/** @type {any} */ frame) => frame.function).join(", from ") || "(no call stack)")), row.bytes, null];
  const rows = rssParts.flatMap((/** @type {string[]} */ [heading, key], /** @type {number} */ index) => {
    const style = `background: ${COLOURS[index]}`;
    find("rss-bar").append(make("div", { style: `${style}; flex: ${rss[key]}`, title: heading }));
    const own = [make("span", {}, make("i", { style }), heading), rss[key], rss[key] / rss.bytes];
    return rss[key] || key === "unexplained_bytes" ? [own, ...(key === "mapped_bytes" ? rss.mappings.map(byStack("\u2003\u2002")) : [])] : [];
  });
  rows.push(...rss.untouched_mappings.map(byStack("Reserved and not resident: ")));
  table("rss-table", [[""], ["", size], ["", (share) => `${(share * 100).toFixed(1)}%`]], rows);
}

function drawTimeline() {
  /** @param {number} index @returns {number[]} */
  const column = (index) => summary.timeline.rows.map((/** @type {number[]} */ row) => row[index]);
  const names = ["heap", "mappings", "GPU", "RSS", "Python objects", "tensors"];
  const used = [1, 2, 3, 4, 5, 6].filter((index) => index === 1 || column(index).some(Boolean));
  // A reservation would flatten the rest. Its entry in the legend brings it back.
  const highest = Math.max(...[1, 3, 4].flatMap(column));
  /** @param {(value: number) => string} show */
  const axis = (show) => ({ stroke: "#8891a5", grid: { stroke: "#8891a525", width: 1 }, ticks: { show: false }, values: (/** @type {unknown} */ _, /** @type {number[]} */ all) => all.map(show) });
  /** @param {(value: number) => string} show */
  const legend = (show) => (/** @type {unknown} */ _, /** @type {number | null} */ value) => (value === null ? "" : show(value));
  /** @param {number} index */
  const series = (index) => ({
    label: names[index - 1], stroke: COLOURS[index - 1], fill: `${COLOURS[index - 1]}1a`, width: 2, value: legend(size), points: { show: false },
    show: index !== 2 || !highest || Math.max(...column(2)) < 8 * highest,
  });
  const extent = () => ({ width: find("timeline").clientWidth, height: 270 });
  const incrs = Array.from({ length: 50 }, (_, power) => 2 ** power);
  const scales = { x: { time: false }, y: { range: { min: { soft: 0, mode: 1 }, max: { pad: 0.05 } } } };
  const options = { ...extent(), scales, axes: [axis(time), { ...axis(size), size: 80, incrs }], series: [{ label: "time", value: legend(time) }, ...used.map(series)] };
  const chart = new uPlot(options, [0, ...used].map(column), find("timeline"));
  addEventListener("resize", () => chart.setSize(extent()));
}

/** @param {number} measure @returns {Flame} */
function flameTree(measure) {
  /** @param {[string, string, boolean]} frame @returns {Flame} */
  const node = ([name, where, isRuntime]) => ({ name, where, isRuntime, value: 0, children: [], byName: new Map() });
  const root = node(["all", "all", true]);
  for (const [amounts, path] of flames[find("space").value].filter((/** @type {number[][]} */ [amounts]) => amounts[measure])) {
    let at = root;
    at.value += amounts[measure];
    for (const frame of (find("direction").value === "top-down" ? path : [...path].reverse()).map((/** @type {number} */ index) => frameNames[index])) {
      const child = at.byName.get(frame[0]) ?? node(frame);
      if (!child.value) at.children.push(child);
      at.byName.set(frame[0], child);
      (at = child).value += amounts[measure];
    }
  }
  return root;
}

function drawFlames() {
  const isTime = (find("measure").hidden = find("space").value === "calls");
  const measure = isTime ? 0 : Number(find("measure").value);
  const [root, show] = [flameTree(measure), isTime ? time : measure === 2 || measure === 3 ? count : size];
  /** @param {{highlight: boolean, data: Flame}} node */
  const colour = ({ highlight, data }) => {
    const shade = [...data.name].reduce((hash, letter) => (hash * 31 + letter.charCodeAt(0)) % 40, 7);
    return highlight ? "#e879f9" : data.isRuntime ? "#cbd5e1" : `hsl(${12 + shade} 92% 72%)`;
  };
  const chart = flamegraph().width(find("flames").clientWidth).cellHeight(22).minFrameSize(2).inverted(true).transitionDuration(0);
  chart.label((/** @type {{data: Flame}} */ { data }) => `${data.where}: ${show(data.value)} (${((100 * data.value) / root.value).toFixed(1)}%)`);
  chart.setColorMapper(colour).setDetailsHandler((/** @type {string | null} */ text) => text && (find("detail").textContent = text));
  chart.setSearchMatch((/** @type {{data: Flame}} */ { data }, /** @type {string} */ term) => term && data.name.toLowerCase().includes(term.toLowerCase()));
  chart.setSearchHandler((/** @type {unknown} */ _, /** @type {number} */ sum) => (find("detail").textContent = `${show(sum)} in the functions that match`));
  find("flames").replaceChildren(root.value ? "" : make("p", {}, "Nothing by this measure."));
  if (root.value) d3.select("#flames").datum(root).call(chart);
  const search = () => root.value && (find("search").value.trim() ? chart.search(find("search").value.trim()) : chart.clear());
  find("search").oninput = search;
  if (find("search").value) search();
}

function drawTables() {
  const { job, functions, processes } = summary;
  /** @type {[string, string][]} */
  const figures = rankFigures.filter((/** @type {string[]} */ [, key]) => job?.spreads[key].maximum);
  /** @type {Column[]} */
  const columns = figures.map(([heading, key]) => [heading, key.endsWith("_ns") ? time : size]);
  const spreads = ["minimum", "median", "maximum"].map((name) => [name, ...figures.map(([, key]) => job.spreads[key][name])]);
  if (job) table("ranks", [["all ranks"], ...columns], spreads);
  const outlier = (/** @type {number} */ rank) => figures.filter(([, key]) => job.spreads[key].outlier_rank === rank).map(([heading]) => heading).join(", ");
  const ranks = job?.ranks.map((/** @type {any} */ one) => [one.rank, one.host, ...figures.map(([, key]) => one[key]), outlier(one.rank)]);
  table("ranks", [["rank", String], ["host"], ...columns, ["outlier in"]], ranks ?? []);
  table("functions", [["function"], ["calls", count], ["total", time], ["self", time], ["off CPU", time], ["median", time], ["p99", time], ["max", time], ["allocated", size]],
    functions.map((/** @type {any} */ one) => [one.name, one.calls, one.total_ns, one.self_ns, one.off_cpu_ns, one.p50_ns, one.p99_ns, one.max_ns, one.bytes_allocated]));
  const invocation = (/** @type {any} */ call) => call.name + (call.args ? ` (${call.args.map((/** @type {any} */ one) => `${one.name}=${JSON.stringify(one.value)}`).join(", ")})` : "");
  table("slowest", [["call"], ["duration", time], ["off CPU", time], ["median", time], ["thread", String], ["from"], ["replay"]],
    summary.slowest_calls.map((/** @type {any} */ one) => [invocation(one), one.duration_ns, one.off_cpu_ns, one.p50_ns, one.tid, one.callers.map(invocation).join(", from "), one.replay]));
  table("processes", [["command"], ["host"], ["ended"], ["pid", String], ["rank", String], ["heap peak", size], ["still held", size], ["allocations", count], ["RSS peak", size]],
    processes.map((/** @type {any} */ one) => [one.command.join(" ").slice(0, 200), one.host, one.ending, one.pid || null, one.rank, one.heap.peak_bytes, one.heap.leaked_bytes, one.heap.allocations, one.rss_peak_bytes]));
}

const spaces = Object.entries({ heap: "heap", mapped: "mappings", gpu: "GPU", python: "Python objects", tensor: "tensors" }).filter(([key]) => key === "heap" || summary[key]?.peak_bytes);
find("space").append(...spaces.map(([value, name]) => make("option", { value }, name)));
if (summary.functions.length) find("space").append(make("option", { value: "calls", selected: showsTime }, "time of calls"));
["space", "measure", "direction"].forEach((id) => (find(id).onchange = drawFlames));
addEventListener("resize", drawFlames);
[drawTotals, drawResident, drawTables, drawTimeline, drawFlames].forEach((draw) => draw());
