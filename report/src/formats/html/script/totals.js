// The totals of the selection.

import { CALLS, SPACES, SPACE_NAMES, overview, usedSpaces } from "#page/data.js";
import { find, make } from "#page/dom.js";
import { hasEveryOwner, isTimed } from "#page/selection.js";
import { measuresOf } from "#page/words.js";

/** @param {Selected} selected @param {number} space */
function card({ state, totals }, space) {
  const isWhole = hasEveryOwner(state) && !isTimed(state);
  const measures = Object.entries(measuresOf(SPACES[space])).filter(([key]) => key !== "short-lived");
  const figures = measures.flatMap(([key, [name, show]]) => {
    const value = totals[space][key];
    return value === undefined ? [] : [make("div", {}, make("dt", {}, name), make("dd", {}, make("data", { value, className: key }, show(value))))];
  });
  const isKnown = space === CALLS ? figures.length > 0 : overview.recorded[space];
  const body = isKnown ? make("dl", {}, ...figures) : make("small", {}, space === CALLS ? "not kept by time" : "not recorded");
  const devices = isWhole ? (overview.devices[space] ?? []).map((line) => make("small", {}, line)) : [];
  const name = SPACE_NAMES[space];
  return make("div", { className: "card", id: `total-${SPACES[space]}` }, make("h2", {}, name[0].toUpperCase() + name.slice(1)), body, ...devices);
}

/** @param {Selected} selected */
export function drawTotals(selected) {
  const isShown = (/** @type {number} */ space) => usedSpaces.includes(space) || space === 0 || (space === 1 && !overview.recorded[space]);
  find("totals").replaceChildren(...[...SPACES.keys()].filter(isShown).map((space) => card(selected, space)));
}
