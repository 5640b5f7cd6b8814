// Draws every view from the state, whenever that changes.

import { drawCalls } from "#page/calls.js";
import { connectControls, drawControls } from "#page/controls.js";
import { STACKS } from "#page/data.js";
import { drawFindings } from "#page/findings.js";
import { drawFlames } from "#page/flames.js";
import { drawFunctions, drawLines } from "#page/places.js";
import { drawProcesses, drawRanks } from "#page/processes.js";
import { drawResident } from "#page/resident.js";
import { select } from "#page/selection.js";
import { drawStack } from "#page/stack.js";
import { read } from "#page/state.js";
import { drawTimeline } from "#page/timeline.js";
import { drawTotals } from "#page/totals.js";
import { treeOf, weigh } from "#page/tree.js";

function draw() {
  const state = read();
  const selected = select(state);
  const tree = treeOf(state.frames);
  const weights = weigh("new", tree, selected.stacks[selected.measure] ?? new Float64Array(STACKS));
  const graph = { tree, weights, old: selected.old && weigh("old", tree, selected.old), isBottomUp: state.direction === "bottom-up" };
  drawTimeline(selected, tree);
  drawFlames(selected, graph);
  drawControls(selected);
  drawTotals(selected);
  drawStack(selected, tree);
  drawLines(selected, tree);
  drawFunctions(selected, graph);
  drawCalls(selected, tree);
  drawResident(state, tree);
  drawProcesses(selected);
}

drawFindings();
drawRanks();
connectControls();
draw();
document.querySelector("main")?.removeAttribute("aria-busy");
addEventListener("hashchange", draw);
addEventListener("resize", draw);
