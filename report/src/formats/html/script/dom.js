// Makes elements. Every name reaches the page as a text node.

export const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#a78bfa", "#ec4899", "#06b6d4", "#ef4444", "#84cc16", "#94a3b8"];

/** @param {string} id */
export const find = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} tag @param {object} properties @param {...(Node | string | null | false)} children */
export function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter((child) => child !== null && child !== false));
  return element;
}

/** @param {string} text @param {() => void} onclick */
export const link = (text, onclick, title = "") => make("button", { className: "link", onclick, title }, text);

/** @param {string} colour */
export const swatch = (colour) => make("i", { style: `background: ${colour}` });

/** Has a button put text on the clipboard. @param {() => string} text */
export function copier(text, button = make("button", {}, "Copy")) {
  const label = button.textContent;
  button.onclick = () => {
    // `navigator.clipboard` is missing from a page that another machine serves.
    const put = (/** @type {ClipboardEvent} */ event) => {
      event.clipboardData?.setData("text/plain", text());
      event.preventDefault();
    };
    document.addEventListener("copy", put, { once: true });
    button.textContent = document.execCommand("copy") ? "Copied" : "Not allowed";
    setTimeout(() => (button.textContent = label), 1200);
  };
  return button;
}

/** Replaces an element's children, and keeps the keyboard at the same place among them. @param {Element} parent @param {Node[]} children */
export function refill(parent, children) {
  const controls = () => [...parent.querySelectorAll("button")];
  const index = controls().findIndex((control) => control === document.activeElement);
  parent.replaceChildren(...children);
  controls()[index]?.focus({ preventScroll: true });
}
