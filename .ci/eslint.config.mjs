// The HTML report's script, and the one that tests it. The libraries beside it are not ours.
const { default: js } = await import("../target/node/node_modules/@eslint/js/src/index.js");
const names = ["document", "addEventListener", "setTimeout", "Event", "uPlot", "flamegraph", "d3"];

export default [{ ...js.configs.recommended, languageOptions: { globals: Object.fromEntries(names.map((name) => [name, "readonly"])) } }];
