// The lists, sliders and buttons that change the state.

import { PERIODS, SPACES, SPACE_NAMES, figures, hasPython, overview, usedSpaces } from "#page/data.js";
import { copier, find, make } from "#page/dom.js";
import { command, hasEveryOwner, hasProcess, isTimed } from "#page/selection.js";
import { WHOLE, read, update } from "#page/state.js";
import { counted, measuresOf, moment } from "#page/words.js";

const { processes } = overview;
/** The tables lead to the others. */
const MAX_OPTIONS = 300;

/** @param {number} process @param {number | null} tid */
export function threadName(process, tid) {
  const name = tid === processes[process].pid ? "main" : processes[process].threadNames[`${tid}`];
  return tid === null ? "other threads" : `thread ${tid}${name ? ` (${name})` : ""}`;
}

/** @param {number} index */
export const processName = (index) => `${processes[index].pid || `${processes[index].count} ended`}: ${processes[index].command.slice(0, 80)}`;

/** @param {string} id @param {[string | number, string][]} options @param {string | number} chosen @param {string} [all] */
function fill(id, options, chosen, all) {
  const shown = options.filter(([value], index) => index < MAX_OPTIONS || value === chosen);
  const elements = [...(all ? [[-1, all]] : []), ...shown].map(([value, text]) => make("option", { value }, `${text}`));
  if (shown.length < options.length) elements.push(make("option", { disabled: true }, `${counted(options.length - shown.length, "more", "more")} in the table`));
  find(id).replaceChildren(...elements);
  find(id).value = `${chosen}`;
  find(id).hidden = options.length < 2;
}

export function connectControls() {
  /** @param {string} id @param {(value: string) => Partial<State>} change */
  const connect = (id, change) => (find(id).onchange = () => update(change(find(id).value)));
  connect("space", (space) => ({ space, stack: -1, focus: "" }));
  connect("measure", (measure) => ({ measure }));
  connect("direction", (direction) => ({ direction, focus: "" }));
  connect("frames", (frames) => ({ frames, focus: "" }));
  connect("rank", (rank) => ({ rank: Number(rank), process: -1, thread: -1 }));
  connect("process", (process) => ({ process: Number(process), thread: -1 }));
  connect("thread", (owner) => (owner === "-1" ? { thread: -1 } : { process: figures.owners[Number(owner)][0], thread: figures.owners[Number(owner)][1] ?? -1 }));
  connect("from", (from) => ({ from: Math.min(Number(from), read().to - 1) }));
  connect("to", (to) => ({ to: Math.max(Number(to), read().from + 1) }));
  connect("compare", () => ({ compare: Number(find("compare").checked) }));
  find("search").oninput = () => update({ search: find("search").value }, read().search !== "");
  find("zoom").onclick = () => update({ zoom: 1 - read().zoom });
  find("reset").onclick = () => update(WHOLE);
  copier(() => command(read()), find("copy-command"));
  find("from").max = `${PERIODS - 1}`;
  find("to").max = `${PERIODS}`;
  find("range").hidden = PERIODS < 2;
  find("frames").hidden = !hasPython;
  find("compare-label").hidden = !overview.isCompared;
}

/** @param {Selected} selected */
export function drawControls({ state, stacks, measure }) {
  const { owners, moments, hasProcesses } = figures;
  const ranks = hasProcesses ? (overview.job?.ranks ?? []) : [];
  const ofRank = [...processes.keys()].filter((index) => hasProcesses && hasProcess({ ...state, process: -1 }, index));
  const threads = [...owners.keys()].filter((owner) => owners[owner][1] !== null && hasProcess(state, owners[owner][0]));
  const hasOneProcess = state.process >= 0 || ofRank.length === 1;
  fill("space", usedSpaces.map((space) => [SPACES[space], SPACE_NAMES[space]]), state.space);
  fill("measure", Object.entries(measuresOf(state.space)).filter(([key]) => stacks[key]).map(([key, [name]]) => [key, name]), measure);
  fill("rank", ranks.map(({ rank, host }) => [rank, `rank ${rank} on ${host}`]), state.rank, "all ranks");
  fill("process", ofRank.map((index) => [index, processName(index)]), state.process, "all processes");
  const chosen = owners.findIndex(([process, tid]) => process === state.process && tid === state.thread);
  fill("thread", threads.filter(() => hasOneProcess).map((owner) => [owner, threadName(...owners[owner])]), chosen, "all threads");
  for (const key of /** @type {const} */ (["direction", "frames", "search", "from", "to"])) {
    if (find(key).value !== `${state[key]}`) find(key).value = `${state[key]}`;
  }
  for (const key of /** @type {const} */ (["from", "to"])) {
    find(`${key}-time`).value = find(key).ariaValueText = moment(moments[state[key]], moments[1] - moments[0], moments[PERIODS]);
  }
  const isWhole = !isTimed(state) && hasEveryOwner(state);
  Object.assign(find("compare"), { checked: isWhole && state.compare === 1, disabled: !isWhole });
  Object.assign(find("zoom"), { ariaPressed: `${state.zoom === 1}`, disabled: !isTimed(state) && !state.zoom });
  find("reset").disabled = isWhole;
  find("command").textContent = command(state);
}
