// What stands around every page.

import { link } from "../core/address.js";
import { h } from "../core/dom.js";
import { showKeys } from "../core/keyboard.js";
import { logOut } from "../core/session.js";
import { switchTheme } from "../core/theme.js";
import { icon } from "./icons.js";

export function brand() {
  return h("a.brand", { href: "#/" }, h("img", { src: "icon.svg", alt: "" }), "skyhop");
}

export function frame({ sections, chosen, me, isLive }, main) {
  const entry = ({ id, title }) =>
    h("a", { href: link([id]), "aria-current": id === chosen && "page" }, icon(id), title);
  const tools = h(
    ".tools",
    h("span.link-state", { class: isLive ? "good" : "bad" }, isLive ? "Live" : "Retrying"),
    tool("keyboard", "Keyboard shortcuts", "?", () => showKeys(sections)),
    tool("theme", "Light or dark", "t", switchTheme),
    tool("leave", "Log out", null, logOut),
  );
  const role = me.is_team ? me.role !== me.name && me.role : "local server";
  const footer = h("footer", h(".account", h("strong", me.name), h("span", role)), tools);
  const aside = h("aside", brand(), h("nav", { "aria-label": "Pages" }, sections.map(entry)), footer);
  const skip = () => document.querySelector("main").focus();
  return h(".frame", h("button.skip.button", { onclick: skip }, "Skip to the page"), aside, main);
}

function tool(drawing, label, key, onclick) {
  const names = { title: label, "aria-label": label, "aria-keyshortcuts": key };
  return h("button.plain", { ...names, onclick }, icon(drawing));
}
