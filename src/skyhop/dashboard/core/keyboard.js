// Shortcuts. A control takes a key by naming it in `aria-keyshortcuts`.

import { openDialog } from "../parts/dialogs.js";
import { link } from "./address.js";
import { h } from "./dom.js";

const HELP = [
  [["j", "k"], "Next and previous row; Enter opens it"],
  [["/"], "Filter the list, or search the log"],
  [["[", "]"], "Previous and next page of a list"],
  [["n", "p"], "Next and previous match in a log"],
  [["s", "f"], "Go to a log's start; follow its end"],
  [["c"], "Cancel the job, after asking"],
  [["t"], "Light or dark"],
  [["Esc"], "Leave a field, or close a dialog"],
];

export function listenForKeys(sections) {
  let afterG = false;
  document.addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
    if (event.target.matches("input:not([type=range]), select, textarea")) {
      if (event.key === "Escape") {
        event.preventDefault(); // a search field would be emptied too
        event.target.blur();
      }
      return;
    }
    const section = afterG && sections.find(({ key }) => key === event.key);
    afterG = !afterG && event.key === "g";
    if (section) location.hash = link([section.id]);
    else if (event.key === "j" || event.key === "k") moveRow(event.key === "j" ? 1 : -1);
    else if (!press(event.key)) return;
    event.preventDefault();
  });
}

export function showKeys(sections) {
  const kbd = (key) => h("kbd", key);
  const row = ([keys, text]) => [h("dt", keys.map(kbd)), h("dd", text)];
  const pages = sections.map(({ key, title }) => [["g", key], title]);
  openDialog("Keyboard", h(".keys", h("dl", pages.map(row)), h("dl", HELP.map(row))));
}

function press(key) {
  const controls = [...document.querySelectorAll("[aria-keyshortcuts]")];
  const control = controls.find((each) => each.getAttribute("aria-keyshortcuts") === key);
  if (control?.matches("input")) {
    control.focus();
    control.select();
  } else control?.click();
  return Boolean(control);
}

function moveRow(step) {
  const rows = [...document.querySelectorAll("main [data-row]")];
  const here = rows.findLastIndex((row) => row.contains(document.activeElement));
  const row = rows[Math.max(0, Math.min(rows.length - 1, here + step))];
  (row?.querySelector("a.row-link") ?? row)?.focus();
}
