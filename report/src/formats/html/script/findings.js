// What the page opens on, and what does not change with the selection.

import { figures, findings, overview } from "#page/data.js";
import { find, link, make } from "#page/dom.js";
import { openStack } from "#page/stack.js";
import { counted, time } from "#page/words.js";

const MAX_WARNINGS = 8;

/** @param {Finding} finding */
function entry({ kind, title, place, source, details, space, stack }) {
  const open = stack !== null && link(place ?? "its stack", () => openStack(stack, space ? { space } : {}));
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
