// Stacked columns.

import { h } from "../core/dom.js";
import { sum } from "../core/format.js";

const STEPS = 4;
const MAX_LABELS = 10;

/** `series` are {name, values}, with a value for each label. */
export function chart(labels, series, format) {
  const totals = labels.map((_, at) => sum(series, ({ values }) => values[at]));
  const step = roundedUp(Math.max(...totals) / STEPS || 1);
  const digits = Math.max(0, -Math.floor(Math.log10(step)));

  function column(label, at) {
    const parts = series
      .map(({ name, values }, index) => ({ name, value: values[at], index }))
      .filter(({ value }) => value);
    const lines = [
      `${label}: ${format(totals[at])}`,
      ...parts.map(({ name, value }) => `${name}: ${format(value)}`),
    ];
    const block = ({ value, index }) =>
      h("i", { class: `series-${index}`, vars: { share: `${((100 * value) / step / STEPS).toFixed(2)}%` } });
    return h(".column", { role: "img", title: lines.join("\n") }, parts.map(block));
  }

  const every = Math.ceil(labels.length / MAX_LABELS);
  return h(
    ".chart",
    h(
      ".scale",
      Array.from({ length: STEPS + 1 }, (_, index) => h("span", format(index * step, digits))),
    ),
    h(".plot", labels.map(column)),
    h(
      ".dates",
      labels.map((label, at) => h("span", (labels.length - 1 - at) % every === 0 && label)),
    ),
  );
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value);
}
