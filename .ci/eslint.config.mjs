// The script of the HTML report. TypeScript checks its names, and knows those of the browser and the libraries.
const { default: js } = await import("../target/node/node_modules/@eslint/js/src/index.js");

export default [{ rules: { ...js.configs.recommended.rules, "no-undef": "off" } }];
