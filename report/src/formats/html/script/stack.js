// One stack in full, with its source lines.

import { labels } from "#page/data.js";
import { copier, find, make } from "#page/dom.js";
import { update } from "#page/state.js";
import { framesOf } from "#page/tree.js";
import { fileAndLine, measuresOf } from "#page/words.js";

/** Shows a stack, and goes there. @param {number} stack @param {Partial<State>} change */
export function openStack(stack, change = {}) {
  update({ ...change, stack });
  find("stack").focus({ preventScroll: true });
  find("stack").scrollIntoView({ block: "nearest" });
}

/** @param {Selected} selected @param {Tree} tree */
export function drawStack({ state, stacks }, tree) {
  const section = find("stack");
  section.hidden = state.stack < 0;
  if (section.hidden) return;
  const node = tree.leaf[state.stack];
  const all = framesOf(tree, node);
  // Several stacks look the same if they differ only in frames that are not shown.
  const alike = [...tree.leaf.keys()].filter((stack) => tree.leaf[stack] === node);
  const amounts = Object.entries(measuresOf(state.space)).flatMap(([key, [name, show]]) => {
    const amount = alike.reduce((sum, stack) => sum + (stacks[key]?.[stack] ?? 0), 0);
    return amount ? [`${name}: ${show(amount)}`] : [];
  });
  const text = () => all.map((frame) => `${labels[frame.label]}${frame.file && ` at ${fileAndLine(frame, true)}`}\n`).join("");
  /** @param {Frame} frame */
  const item = (frame) => make("li", { className: frame.isRuntime ? "runtime" : "" }, labels[frame.label], " ", make("small", {}, fileAndLine(frame, true)), frame.source && make("code", {}, frame.source));
  const close = make("button", { onclick: () => update({ stack: -1 }) }, "Close");
  const heading = make("div", { className: "bar" }, make("h2", {}, "Stack"), make("small", {}, amounts.join(", ")), copier(text), close);
  section.replaceChildren(heading, make("ol", {}, ...all.map(item)));
}
