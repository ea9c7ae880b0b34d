// Builds elements, and updates a page in place, so that focus, selection and scrolling outlive a refresh.
// Strings only ever become text nodes and attribute values.

const HANDLERS = ["onclick", "oninput", "onchange", "onsubmit", "onkeydown"];

/** `h("a.button", {href}, "text")`. The properties may be left out, and so may a child, as null or false. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const { class: more, vars = {}, key, ...properties } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (classes.length || more) element.className = [...classes, more].filter(Boolean).join(" ");
  if (key !== undefined) element.dataset.key = key;
  for (const [name, value] of Object.entries(vars)) element.style.setProperty(`--${name}`, value);
  for (const [name, value] of Object.entries(properties)) {
    // A handler that returned false would cancel its event, and with it the key that was typed.
    if (HANDLERS.includes(name)) element[name] = value ? (event) => void value(event) : null;
    else if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  for (const child of shown(rest)) element.append(child);
  return element;
}

/** A place for an element that keeps its own state, which `render` leaves alone. */
export function slot(guest) {
  return Object.assign(h(".slot"), { guest });
}

export function render(parent, ...children) {
  updateChildren(parent, h("div", children));
  for (const place of parent.querySelectorAll(".slot")) {
    if (place.firstChild !== place.guest) place.replaceChildren(place.guest);
  }
}

function shown(children) {
  return children.flat(Infinity).filter((child) => child || child === 0);
}

function kind(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""} ${node.classList?.[0] ?? ""}`;
}

function updateChildren(parent, wanted) {
  const spare = Map.groupBy(parent.childNodes, kind);
  const nodes = [...wanted.childNodes].map((fresh) => {
    const old = spare.get(kind(fresh))?.shift();
    return old ? update(old, fresh) : fresh;
  });
  for (const left of spare.values()) left.forEach((node) => node.remove());
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    // The content security policy refuses the attribute, but not the same through its object.
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name of HANDLERS) old[name] = fresh[name];
  const value = fresh.value;
  if (fresh.guest) old.guest = fresh.guest;
  else updateChildren(old, fresh);
  if (old.matches("select, input:not(:focus)")) old.value = value;
  return old;
}
