// Goes at the end of an HTML report. It uses the page as a person would, and leaves what it has seen in the title.
const labels = () => [...document.querySelectorAll("#flames g:not(.fade) .d3-flame-graph-label")].map((label) => label.textContent);
const pause = () => new Promise((resolve) => setTimeout(resolve, 300));
const choose = (id, value, event) => Object.assign(document.getElementById(id), { value }).dispatchEvent(new Event(event));

(async () => {
  await pause();
  const seen = { charts: document.querySelectorAll("#timeline canvas").length, atFirst: labels(), text: document.body.innerText };
  [...document.querySelectorAll("#flames g")].find((frame) => frame.textContent.includes("remember_session")).dispatchEvent(new Event("click"));
  await pause();
  seen.zoomed = labels();
  choose("measure", "1", "change");
  await pause();
  choose("search", " REMEMBER ", "input");
  seen.found = document.getElementById("detail").textContent;
  document.title = encodeURIComponent(JSON.stringify(seen));
})();
