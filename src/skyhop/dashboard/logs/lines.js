// A piece of a log as elements.

import { h } from "../core/dom.js";
import { readLine } from "./colours.js";

// What the server puts before each line: the task or the node, and the process.
const SOURCE = /^\([^()\n]* pid=[^()\n]*\) /;
const FLAGS = ["bold", "dim", "italic", "underline"];

/** Draws the lines with `sought` marked. Also returns the style in which the text ends. */
export function drawLines(text, sought, style = {}) {
  const lines = text ? text.replace(/\n$/, "").split("\n") : [];
  const elements = lines.map((line) => {
    const source = line.match(SOURCE)?.[0] ?? "";
    const read = readLine(line.slice(source.length), style);
    style = read.style;
    const runs = [{ text: source, style: { dim: true } }, ...read.runs];
    return h(".line", marked(runs, sought).map(drawRun));
  });
  return { elements, style };
}

/** Lower-cases ASCII letters only, as the server's search does. That keeps every position. */
function folded(text) {
  return text.replace(/[A-Z]+/g, (letters) => letters.toLowerCase());
}

/** Cuts the runs where matches begin and end. One match may span several colours. */
function marked(runs, sought) {
  const whole = sought ? folded(runs.map(({ text }) => text).join("")) : "";
  const edges = [];
  for (let at = 0; sought && (at = whole.indexOf(folded(sought), at)) >= 0;)
    edges.push(at, (at += sought.length));
  const pieces = [];
  let passed = 0;
  let at = 0;
  for (let { text, style } of runs) {
    while (text) {
      while (edges[passed] <= at) passed++;
      const length = Math.min(text.length, (edges[passed] ?? Infinity) - at);
      pieces.push({ text: text.slice(0, length), style, isMatch: passed % 2 === 1 });
      [text, at] = [text.slice(length), at + length];
    }
  }
  return pieces;
}

function drawRun({ text, style, isMatch }) {
  if (isMatch) return h("mark", text);
  if (!Object.values(style).some(Boolean)) return text;
  const run = h("span", { class: FLAGS.filter((flag) => style[flag]).join(" ") }, text);
  run.style.color = (style.inverse ? (style.paper ?? "var(--terminal)") : style.ink) ?? "";
  run.style.backgroundColor = (style.inverse ? (style.ink ?? "var(--terminal-text)") : style.paper) ?? "";
  return run;
}
