// What pages are made of.

import { link } from "../core/address.js";
import { h } from "../core/dom.js";
import { clock, moment, relative } from "../core/format.js";
import { icon } from "./icons.js";

/** `under` is the list that it belongs to, as [title, id]. */
export function header(title, { under, beside, about, actions } = {}) {
  const crumb = under && h("a.crumb", { href: link([under[1]]) }, under[0]);
  const text = h("div", crumb, h(".title", h("h1", title), beside), about && h("p.muted", about));
  return h("header.page-header", text, actions && h(".actions", actions));
}

export function card(title, content, aside) {
  return h("section.card", { key: title }, h("header", h("h2", title), aside), content);
}

/** Pairs of a label and a value. Those with no value are left out. */
export function facts(pairs) {
  const fact = ([label, value]) => (value || value === 0) && h("div", h("dt", label), h("dd", value));
  return h("dl.card.facts", pairs.map(fact));
}

export function empty(drawing, title, text, command) {
  return h(".empty", h(".emblem", icon(drawing)), h("h2", title), h("p", text), command && copyable(command));
}

export const emptyCard = (...parts) => h(".card", empty(...parts));

export function copyable(text) {
  return h(".copyable", h("code", text), copyButton(text));
}

export function copyButton(text) {
  async function onclick({ currentTarget: button }) {
    await navigator.clipboard.writeText(text);
    button.animate({ color: "var(--good)", transform: "scale(1.25)", offset: 0.2 }, 700);
  }
  // Browsers give no clipboard to a page that came over plain HTTP from another host.
  const label = { "aria-label": "Copy", title: "Copy" };
  return navigator.clipboard && h("button.plain", { type: "button", onclick, ...label }, icon("copy"));
}

export function when(at) {
  return at ? h("time", { title: moment(at) }, relative(at)) : null;
}

/** Events, the latest first. */
export function history(events) {
  const shown = events.filter(({ kind }) => kind !== "span").slice(-200);
  const row = ({ at, kind, message }) => h("li", { class: kind }, h("time", clock(at)), h("span", message));
  return h("ol.history", { tabindex: 0, "aria-label": "Events" }, shown.reverse().map(row));
}
