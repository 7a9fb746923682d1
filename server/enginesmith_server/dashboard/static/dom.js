// Building and updating elements. Strings always become text nodes, so users' text is never read as HTML.

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replace an element's content if it changed, keeping the keyboard's focus on the same link or button. */
export function show(element, ...children) {
  const next = h("div", {}, children);
  if (next.innerHTML === element.innerHTML) return;
  const controls = () => [...element.querySelectorAll("a, button")];
  const identity = (control) => control.getAttribute("href") ?? control.textContent;
  const focused = controls().find((control) => control === document.activeElement);
  const scrolled = element.querySelector(".scroll")?.scrollLeft;
  element.replaceChildren(...next.childNodes);
  if (scrolled) element.querySelector(".scroll")?.scrollTo(scrolled, 0);
  if (focused) controls().find((control) => identity(control) === identity(focused))?.focus({ preventScroll: true });
}

export const loading = () => h("div", { class: "loading", role: "status", "aria-label": "Loading" }, h("i"), h("i"));

/** A slot that shows the loading state until `show` fills it. */
export const slot = () => h("div", {}, loading());

export const card = (title, ...content) => h("section", { class: "card" }, title && h("h2", {}, title), content);

export const empty = (title, ...advice) => h("div", { class: "empty" }, h("strong", {}, title), h("p", {}, advice));

export const badge = (text, tone = text) => h("span", { class: `badge ${tone}` }, text);

/** Each column is [heading, cell of a row, class]; the class `number` aligns right and `wide` hides on a phone. */
export function table(columns, rows) {
  const headings = columns.map(([heading, , kind]) => h("th", { scope: "col", class: kind }, heading));
  const line = (row) => h("tr", {}, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row) ?? "–")));
  const grid = h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, rows.map(line)));
  return h("div", { class: "scroll" }, grid);
}
