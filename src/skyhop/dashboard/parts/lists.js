// Tables, with the filters and pages that the address holds.

import { changed, current, link, param, replace } from "../core/address.js";
import { h } from "../core/dom.js";
import { number } from "../core/format.js";
import { seesOthers } from "../core/session.js";
import { icon } from "./icons.js";
import { empty } from "./layout.js";
import { prose } from "./status.js";

export const PAGE_SIZE = 50;

/** A column is [title, row => content, class]. A click on a row follows its `rowLink`. */
export function table(columns, rows, key = (row) => row.name, chosen = null) {
  const used = columns.filter(Boolean);
  const line = (row) => {
    const marks = { key: key(row), class: row === chosen && "chosen", "data-row": true, tabindex: -1 };
    const cells = used.map(([, content, kind]) => cell(content(row), kind));
    return h("tr", { ...marks, onclick: openRow }, cells);
  };
  const titles = used.map(([title, , kind]) => h("th", { class: kind, scope: "col" }, title));
  return h(".scroller", h("table", h("thead", h("tr", titles)), h("tbody", rows.map(line))));
}

function cell(content, kind) {
  const mayBeCut = typeof content === "string" && content.length > 30;
  return h("td", { class: kind, title: mayBeCut && content }, content || h("span.none", "–"));
}

function openRow({ target, currentTarget }) {
  if (!target.closest("a, button, select") && getSelection().isCollapsed) {
    currentTarget.querySelector("a.row-link")?.click();
  }
}

export function rowLink(href, name, note) {
  return noted(h("a.row-link", { href }, name), note);
}

export function noted(content, note) {
  return [content, note && h(".note", { title: note }, prose(note))];
}

/** `left`, and a search box. With a `me` who sees other people's things, also a choice of whose to show. */
export function filterBar(left, searchLabel, me) {
  const owners = Object.entries({ "": "Everyone's", me: "Mine" });
  const whose = me && seesOthers(me) && choices("owner", "Whose", owners);
  return h(".filters", left, h(".spacer"), whose, searchBox(searchLabel));
}

export function searchField(label, value, handlers) {
  const names = { placeholder: label, "aria-label": label, "aria-keyshortcuts": "/" };
  const input = h("input", { type: "search", value, maxlength: 200, ...handlers, ...names });
  return h("label.search", icon("search"), input, h("kbd", "/"));
}

function searchBox(label) {
  let timer;
  const oninput = ({ target }) => {
    clearTimeout(timer);
    timer = setTimeout(() => target.isConnected && replace({ q: target.value }), 120);
  };
  return searchField(label, param("q"), { oninput });
}

/** Options are [value, label, count]. The one with the empty value is the default. */
export function choices(name, label, options) {
  const chosen = options.some(([value]) => value === param(name)) ? param(name) : "";
  const option = ([value, text, total]) => {
    const properties = { href: changed({ [name]: value }), "aria-current": value === chosen && "true" };
    return h("a", properties, text, total !== undefined && h("span.count", number(total)));
  };
  return h("nav.choices", { key: name, "aria-label": label }, options.map(option));
}

export const matchesOwner = (me, { user_name }) => param("owner") !== "me" || user_name === me.name;

export function matchesSearch(...texts) {
  return texts.join("\n").toLowerCase().includes(param("q").trim().toLowerCase());
}

export function noMatch(things) {
  const reset = h("a", { href: link(current().segments) }, "Clear the filters");
  return empty("search", `No ${things} match`, [reset, " to see them all."]);
}

export function pageStart() {
  return (Math.min(Math.max(parseInt(param("page")) || 1, 1), 1e6) - 1) * PAGE_SIZE;
}

export function pager(total) {
  const start = pageStart();
  const step = (text, key, by, exists) => {
    const href = changed({ page: start / PAGE_SIZE + 1 + by });
    return h("a.button", exists ? { href, "aria-keyshortcuts": key } : { "aria-disabled": "true" }, text);
  };
  const range = `${number(start + 1)}–${number(Math.min(total, start + PAGE_SIZE))} of ${number(total)}`;
  const steps = [step("Previous", "[", -1, start > 0), step("Next", "]", 1, start + PAGE_SIZE < total)];
  return total > PAGE_SIZE && h("footer.pager", h("span.muted", range), steps);
}

/** Pages a list that was loaded whole. */
export function pagedTable(things, columns, rows, ...rest) {
  const page = rows.slice(pageStart(), pageStart() + PAGE_SIZE);
  return page.length ? [table(columns, page, ...rest), pager(rows.length)] : noMatch(things);
}

export const listCard = (...parts) => h(".card", pagedTable(...parts));
