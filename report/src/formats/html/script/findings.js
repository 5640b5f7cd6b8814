// What the page opens on, and what does not change with the selection.

import { figures, findings, frames, labels, overview } from "#page/data.js";
import { find, link, make } from "#page/dom.js";
import { openStack } from "#page/stack.js";
import { treeOf } from "#page/tree.js";
import { counted, place, time } from "#page/words.js";

const MAX_WARNINGS = 8;

/** @param {Finding} finding */
function entry({ kind, title, details, space, stack }) {
  const tree = treeOf("mixed");
  const frame = frames[tree.blamed[tree.leaf[stack ?? 0]]];
  const source = stack !== null && frame.source;
  const open = stack !== null && link(place(frame), () => openStack(stack, space ? { space } : {}), labels[frame.label]);
  const text = make("div", {}, make("b", {}, title), open, source && make("code", {}, source), details.length > 0 && make("pre", {}, details.join("\n")));
  return make("div", { className: "finding" }, make("span", { className: `kind ${kind}` }, kind), text);
}

export function drawFindings() {
  const { processes, warnings, leaks, isRunning } = overview;
  find("program").textContent = find("program").title = processes[0]?.command ?? "";
  document.title = `${processes[0]?.command ?? overview.trace} - inject`;
  const all = counted(processes.reduce((sum, process) => sum + process.count, 0), "process", "processes");
  find("extent").textContent = `${all}, ${time(figures.moments.at(-1) ?? 0)}${isRunning ? " so far, and still running" : ""}`;
  const items = warnings.map((warning) => make("li", {}, warning));
  const rest = items.splice(MAX_WARNINGS);
  if (rest.length) items.push(make("li", {}, make("details", {}, make("summary", {}, counted(rest.length, "more warning")), make("ul", {}, ...rest))));
  find("warnings").append(...items);
  find("leaks").textContent = leaks?.replace(/^leaks: */, "") ?? "No scan was made: inject-run --leaks finds what is lost, and what holds the rest.";
  find("finding-list").append(...findings.map(entry), findings.length ? "" : "No stack grows all through the run, and no process has died.");
}
