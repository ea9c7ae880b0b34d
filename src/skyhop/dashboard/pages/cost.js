import { param } from "../core/address.js";
import { post } from "../core/api.js";
import { h } from "../core/dom.js";
import { dollars, sum } from "../core/format.js";
import { chart, figures, meter } from "../parts/charts.js";
import { card, emptyCard, header } from "../parts/layout.js";
import { choices, listCard } from "../parts/lists.js";

const RANGES = [
  ["1d", "24 hours"],
  ["7d", "7 days"],
  ["", "30 days"],
  ["90d", "90 days"],
];
const GROUPINGS = [
  ["", "User"],
  ["infra", "Place"],
  ["gpu", "GPU"],
  ["workspace", "Workspace"],
];
const MEASURES = {
  dollars: ["Cost", dollars],
  gpu_hours: ["GPU hours", hours],
  node_hours: ["Node hours", hours],
};
const COLOURS = 6;

export function costPage() {
  return {
    async load(signal) {
      const { edges, labels } = periods();
      const [by, grouping] = GROUPINGS.find(([id]) => id === param("by")) ?? GROUPINGS[0];
      return { labels, grouping, ...(await post("dashboard/cost", { edges, by: by || "user" }, signal)) };
    },
    view,
    everyMs: 15_000,
  };
}

/** Hours or days of the browser's time zone. The last is the present one. */
function periods() {
  const today = new Date();
  const [year, month, day] = [today.getFullYear(), today.getMonth(), today.getDate()];
  const isHourly = param("range") === "1d";
  const length = isHourly ? 24 : ({ "7d": 7, "90d": 90 }[param("range")] ?? 30);
  const hour = today.setMinutes(0, 0, 0);
  const starts = Array.from({ length: length + 1 }, (_, index) => {
    const ahead = index + 1 - length;
    return isHourly ? new Date(hour + ahead * 3600_000) : new Date(year, month, day + ahead);
  });
  const style = isHourly
    ? { hour: "2-digit", minute: "2-digit", hourCycle: "h23" }
    : { month: "short", day: "numeric" };
  return {
    edges: starts.map((it) => it / 1000),
    labels: starts.slice(0, -1).map((it) => it.toLocaleString([], style)),
  };
}

function hours(value, digits = value < 10 ? 2 : 0) {
  return value.toLocaleString("en-US", { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

function view({ labels, grouping, series, dollars_per_hour }) {
  const about = "Estimated from list prices. Machines that you own cost nothing, and count in hours.";
  const groupings = choices("by", "Group by", GROUPINGS);
  const top = [
    header("Cost", { about }),
    h(".filters", choices("range", "Range", RANGES), h(".spacer"), h("span.muted", "By"), groupings),
  ];
  if (!series.length) {
    const text = "Every cluster, job and replica is counted here, from its launch to its end.";
    return [top, emptyCard("cost", "Nothing ran in this time", text)];
  }
  const total = (measure) => sum(series, (each) => totalOf(each, measure));
  // Where nothing has a price, the hours are what there is to see.
  const usual = Object.keys(MEASURES).find(total);
  const measure = Object.hasOwn(MEASURES, param("measure")) ? param("measure") : usual;
  const ranked = series.toSorted((a, b) => totalOf(b, measure) - totalOf(a, measure));
  const isImplied = (id) => id === usual && id !== param("measure");
  const measures = Object.entries(MEASURES).map(([id, [label]]) => [isImplied(id) ? "" : id, label]);
  const [title, format] = MEASURES[measure];
  const columnChart = chart(labels, drawn(ranked, measure), format);
  return [
    top,
    figures([
      ["Cost", dollars(total("dollars"))],
      ["Running now", dollars(dollars_per_hour), "an hour"],
      ["GPU hours", hours(total("gpu_hours"))],
      ["Node hours", hours(total("node_hours"))],
    ]),
    card(`${title} over time`, columnChart, choices("measure", "Measure", measures)),
    listCard("groups", columns(grouping, ranked, measure, total(measure)), ranked),
  ];
}

const totalOf = (series, measure) => sum(series[measure], (value) => value);

/** One series for each colour. The smallest groups are summed into the last. */
function drawn(ranked, measure) {
  const own = ranked.map((each) => ({ name: each.name, values: each[measure] }));
  if (own.length <= COLOURS) return own;
  const rest = own.splice(COLOURS - 1);
  const values = rest[0].values.map((_, at) => sum(rest, (each) => each.values[at]));
  return [...own, { name: "Others", values }];
}

function columns(grouping, ranked, measure, whole) {
  const colour = (each) => `series-${Math.min(ranked.indexOf(each), COLOURS - 1)}`;
  const name = (each) => h("span.holder", h("i.held", { class: colour(each) }), h("strong", each.name));
  const totalColumn = ([id, [title, format]]) => [title, (each) => format(totalOf(each, id)), "number"];
  return [
    [grouping, name, "wide"],
    ["Share", (each) => h("div", { class: colour(each) }, meter(totalOf(each, measure) / whole)), "wide"],
    ...Object.entries(MEASURES).map(totalColumn),
  ];
}
