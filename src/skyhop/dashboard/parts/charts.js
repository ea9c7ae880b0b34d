// Headline numbers, meters, and a chart of stacked columns.

import { h } from "../core/dom.js";
import { sum } from "../core/format.js";

const STEPS = 4;
const MAX_LABELS = 10;

/** Each is [label, value, note, share], where a share from 0 to 1 draws a meter. */
export function figures(items) {
  const figure = ([label, value, note, share]) => {
    const amount = h("div", h("strong", value), h("small", note));
    return h(".card.figure", h("span", label), amount, share !== undefined && meter(share));
  };
  return h(".figures", items.map(figure));
}

export function meter(share) {
  return h("span.meter", { vars: { share: `${Math.min(100, 100 * share || 0).toFixed(1)}%` } });
}

/** `series` are {name, values}, with a value for each label. */
export function chart(labels, series, format) {
  const totals = labels.map((_, at) => sum(series, ({ values }) => values[at]));
  const step = roundedUp(Math.max(...totals) / STEPS || 1);
  const digits = Math.max(0, -Math.floor(Math.log10(step)));

  function column(label, at) {
    const parts = series
      .map(({ name, values }, index) => ({ name, value: values[at], index }))
      .filter(({ value }) => value);
    const lines = parts.map(({ name, value }) => `${name}: ${format(value)}`);
    const title = [`${label}: ${format(totals[at])}`, ...lines].join("\n");
    const block = ({ value, index }) =>
      h("i", { class: `series-${index}`, vars: { share: `${((100 * value) / step / STEPS).toFixed(2)}%` } });
    return h(".column", { role: "img", title }, parts.map(block));
  }

  const every = Math.ceil(labels.length / MAX_LABELS);
  const scale = Array.from({ length: STEPS + 1 }, (_, index) => h("span", format(index * step, digits)));
  const dates = labels.map((label, at) => h("span", (labels.length - 1 - at) % every === 0 && label));
  return h(".chart", h(".scale", scale), h(".plot", labels.map(column)), h(".dates", dates));
}

function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 3, 4, 5, 6, 8, 10].find((factor) => factor * unit >= value);
}
