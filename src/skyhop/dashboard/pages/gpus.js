import { link, param } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, number, sum } from "../core/format.js";
import { figures } from "../parts/charts.js";
import { emptyCard, header } from "../parts/layout.js";
import { choices, filterBar, listCard, matchesSearch, noted } from "../parts/lists.js";
import { notice } from "../parts/status.js";

const MAX_SQUARES = 32;

export function gpusPage() {
  // Each load asks the back ends themselves.
  return { load: (signal) => get("dashboard/gpus", {}, signal), view, everyMs: 10_000 };
}

function view({ nodes, places }) {
  const heading = header("GPUs", { about: "Every node's accelerators, and who holds them." });
  const silent = places.filter(({ status }) => status !== "UP");
  const problems = silent.map(({ name, notes }) => notice("bad", `${name} is not listed`, notes.join(" ")));
  const notes = places.filter(({ status, notes }) => status === "UP" && notes.length);
  const footnotes = notes.map(({ name, notes }) => h("p.muted", `${name}: ${notes.join(" ")}`));
  if (!nodes.length) {
    const text =
      "No back end that answers has any. This command says which are set up, and what the others lack.";
    return [heading, problems, emptyCard("gpus", "No GPUs", text, "skyhop check"), footnotes];
  }
  const withRoom = nodes.filter(({ free }) => free > 0);
  const shown = (param("show") === "free" ? withRoom : nodes).filter((node) => {
    const holders = node.holders.flatMap(({ user_name, cluster_name }) => [user_name, cluster_name]);
    return matchesSearch(node.name, node.infra, node.accelerator, ...holders);
  });
  const show = choices("show", "Nodes", [
    ["", "All nodes", nodes.length],
    ["free", "With free GPUs", withRoom.length],
  ]);
  return [
    heading,
    problems,
    figures([...Map.groupBy(nodes, ({ accelerator }) => accelerator)].map(kindFigure)),
    filterBar(show, "Node, GPU or user"),
    listCard("nodes", COLUMNS, shown, (node) => `${node.infra} ${node.name} ${node.accelerator}`),
    footnotes,
  ];
}

function kindFigure([name, nodes]) {
  const [total, free] = [sum(nodes, (node) => node.total), sum(nodes, (node) => node.free ?? 0)];
  const where = `on ${count(nodes.length, "node")}`;
  if (nodes.some((node) => node.free === null)) return [name, number(total), where];
  return [name, `${number(free)} free`, `of ${number(total)} ${where}`, 1 - free / total];
}

const held = (node) => sum(node.holders, (it) => it.count);

/** What is taken, but by nothing of this server's. A node that takes no work counts none as free. */
function foreign(node) {
  return node.takes_work && node.free !== null ? Math.max(0, node.total - node.free - held(node)) : 0;
}

function squares(node) {
  const kinds = node.holders.flatMap((holder, index) => Array(holder.count).fill(`held series-${index % 6}`));
  kinds.push(...Array(foreign(node)).fill("foreign"));
  const rest = node.takes_work && node.free !== null ? "free" : "off";
  const drawn = Math.min(node.total, MAX_SQUARES);
  const square = (_, index) => h("i", { class: kinds[Math.floor((index * node.total) / drawn)] ?? rest });
  return h("span.squares", { "aria-hidden": "true" }, Array.from({ length: drawn }, square));
}

function holder({ count, user_name, cluster_name, owner }, index) {
  const [kind, id] = (owner ?? "").split("/");
  const page = { job: ["jobs", id], service: ["services", id] }[kind] ?? ["clusters", cluster_name];
  const swatch = h("i", { class: `held series-${index % 6}` });
  const what = cluster_name && h("a", { href: link(page) }, cluster_name);
  return h("span.holder", swatch, `${user_name ?? "Another user"} × ${count} `, what);
}

function holders(node) {
  const others =
    foreign(node) > 0 && h("span.holder", h("i.foreign"), `Outside this server × ${foreign(node)}`);
  return (node.holders.length > 0 || others) && h(".holders", node.holders.map(holder), others);
}

const COLUMNS = [
  ["Node", (node) => noted(h("strong", node.name), !node.takes_work && "Takes no new work")],
  ["Where", (node) => node.infra],
  ["GPU", (node) => node.accelerator],
  ["", squares],
  ["Used", (node) => node.free !== null && String(foreign(node) + held(node)), "number"],
  ["Free", (node) => (node.free === null ? "unknown" : String(node.free)), "number"],
  ["Held by", holders, "wide"],
];
