// Building and updating elements. Strings always become text nodes, so users' text is never read as HTML.

const OWN_STATE = ["open", "aria-busy"]; // attributes that the user's actions set, and an update leaves alone

function build(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false);

export const h = (tag, attributes = {}, ...children) => build(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const identity = (node) => `${node.nodeName} ${node.getAttribute?.("href") ?? node.dataset?.key}`;

/** Make `element`'s children like those of `next`, keeping the nodes that stay, so that no click or selection is lost. */
function patchChildren(element, next) {
  const [old, wanted] = [[...element.childNodes], [...next.childNodes]];
  old.slice(wanted.length).forEach((node) => node.remove());
  wanted.forEach((node, index) => {
    const kept = old[index];
    if (!kept) element.append(node);
    else if (identity(kept) !== identity(node)) kept.replaceWith(node);
    else if (kept instanceof Element) patch(kept, node);
    else if (kept.data !== node.data) kept.data = node.data;
  });
}

function patch(element, next) {
  for (const name of element.getAttributeNames()) {
    if (!next.hasAttribute(name) && !OWN_STATE.includes(name)) element.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) if (element.getAttribute(name) !== value) element.setAttribute(name, value);
  element.onclick = next.onclick;
  patchChildren(element, next);
}

/** Update an element's content, keeping the keyboard's focus on the same link or button. */
export function show(element, ...children) {
  const controls = () => [...element.querySelectorAll("a, button")];
  const focused = controls().find((control) => control === document.activeElement);
  patchChildren(element, h("div", {}, children));
  if (focused && !focused.isConnected) {
    controls().find((control) => identity(control) === identity(focused))?.focus({ preventScroll: true });
  }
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

/** Named values; those that are null are left out. */
export const facts = (values) => h("dl", { class: "facts" }, Object.entries(values).filter(([, value]) => value != null)
  .map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));

/** A box that stands out. Its tone is `failed`, or `queued` for a warning. */
export const callout = (tone, title, ...content) => h("div", { class: `problem ${tone}` }, h("strong", {}, title), content);

export const capitalised = (text) => text.replace(/^./, (first) => first.toUpperCase());
