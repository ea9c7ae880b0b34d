import { link } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, number, sum } from "../core/format.js";
import { emptyCard, header, when } from "../parts/layout.js";
import { filterBar, listCard, matchesSearch, noted } from "../parts/lists.js";
import { badge } from "../parts/status.js";

export function volumesPage({ me }) {
  return { load: (signal) => get("volumes", {}, signal), view: (all) => view(all, me), everyMs: 4000 };
}

function view(all, me) {
  const heading = header("Volumes", { about: "Disks that outlive the clusters and jobs that mount them." });
  if (!all.length) {
    const text = "Make one to keep checkpoints and data from one run to the next.";
    return [heading, emptyCard("volumes", "No volumes", text, "skyhop volumes apply volume.yaml")];
  }
  const shown = all.filter((it) => matchesSearch(it.name, it.type, place(it), it.user_name));
  const total = `${count(all.length, "volume")}, ${number(sum(all, ({ size }) => Number(size) || 0))} GiB`;
  return [heading, filterBar(h("span.muted", total), "Filter"), listCard("volumes", columns(me), shown)];
}

const place = ({ cloud, region, zone }) => [cloud.toLowerCase(), region, zone].filter(Boolean).join("/");

function users({ usedby_clusters, usedby_jobs, usedby_pods }) {
  const others = usedby_clusters.length ? usedby_jobs : [...usedby_jobs, ...usedby_pods];
  const links = usedby_clusters.map((name) => h("a.tag", { href: link(["clusters", name]) }, name));
  const names = [...links, ...others.map((name) => h("span.tag", name))];
  return names.length > 0 && [names.slice(0, 3), names.length > 3 && ` and ${names.length - 3} more`];
}

function columns(me) {
  const name = (it) => [h("strong", it.name), it.is_ephemeral && h("span.tag", "ephemeral")];
  return [
    ["Name", (it) => noted(name(it), it.error_message), "wide"],
    ["Status", (it) => badge(it.status)],
    ["Size", (it) => it.size && `${it.size} GiB`, "number"],
    ["Type", (it) => it.type],
    ["Where", place],
    ["Used by", users],
    me.is_team && ["User", (it) => it.user_name],
    ["Last used", (it) => when(it.last_attached_at)],
  ];
}
