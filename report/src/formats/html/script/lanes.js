// The longer calls and regions of each thread, under the timeline.

import { threadName } from "#page/controls.js";
import { figures, frames, labels, overview } from "#page/data.js";
import { find, make } from "#page/dom.js";
import { hasProcess } from "#page/selection.js";
import { colourOf, counted, shortened, time } from "#page/words.js";

const MAX_LANES = 4;
const ROW_PIXELS = 16;

/** @param {State} state @param {Tree} tree @param {number[]} range @param {(start: number, end: number) => void} onChosen */
export function drawLanes(state, tree, [start, end], onChosen) {
  const pixels = find("timeline").clientWidth;
  const isShown = (/** @type {Span} */ [process, tid, , , from, to]) =>
    hasProcess(state, process) && (state.thread < 0 || state.thread === tid) && to > start && from < end && to - from > (end - start) / pixels;
  /** @type {Map<string, Span[]>} */
  const threads = new Map();
  for (const span of figures.spans.filter(isShown)) {
    const name = `${threadName(span[0], span[1])}${overview.processes.length > 1 ? ` of process ${overview.processes[span[0]].pid}` : ""}`;
    threads.set(name, threads.get(name) ?? []).get(name)?.push(span);
  }
  const frameOf = (/** @type {Span} */ span) => frames[tree.frame[tree.leaf[span[3]]]];
  const percent = (/** @type {number} */ ns) => (100 * (Math.min(Math.max(ns, start), end) - start)) / (end - start);
  const lanes = [...threads].slice(0, MAX_LANES).flatMap(([name, spans]) => {
    const rows = spans.reduce((most, span) => Math.max(most, span[2] + 1), 0);
    const lane = make("div", { className: "lane", style: `height: ${ROW_PIXELS * rows}px` });
    d3.select(lane).selectAll("div").data(spans).join("div")
      .attr("class", "frame")
      .attr("title", (/** @type {Span} */ span) => `${labels[frameOf(span).label]}: ${time(span[5] - span[4])}`)
      .attr("style", (/** @type {Span} */ span) => {
        const [left, right] = [percent(span[4]), percent(span[5])];
        return `left: ${left}%; width: ${right - left}%; top: ${ROW_PIXELS * span[2]}px; background: ${colourOf(frameOf(span))}`;
      })
      .text((/** @type {Span} */ span) => ((span[5] - span[4]) * pixels > 24 * (end - start) ? shortened(labels[frameOf(span).label]) : ""))
      .on("click", (/** @type {Event} */ _, /** @type {Span} */ span) => onChosen(span[4], span[5]));
    return [make("small", {}, name), lane];
  });
  const others = threads.size > MAX_LANES ? `Choose a thread for the lanes of ${counted(threads.size - MAX_LANES, "other")}. ` : "";
  const note = overview.functions.length > 0 && figures.hasTimedCalls && `${others}Calls too short or too deep to draw are in the tables and the flame graph.`;
  find("lanes").replaceChildren(...lanes, make("small", {}, note));
}
