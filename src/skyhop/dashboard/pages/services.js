import { link } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, number } from "../core/format.js";
import { seesOthers } from "../core/session.js";
import { emptyCard, header, when } from "../parts/layout.js";
import { filterBar, listCard, matchesOwner, matchesSearch, rowLink } from "../parts/lists.js";
import { badge } from "../parts/status.js";

export function servicesPage({ me }) {
  return { load: (signal) => get("services", { all_users: true }, signal), view: (all) => view(all, me) };
}

function view(all, me) {
  const heading = header("Services", { about: "Replicas behind one address, scaled to their traffic." });
  if (!all.length) {
    const text = "Add a service section to a task file, and bring it up.";
    return [heading, emptyCard("services", "No services", text, "skyhop serve up service.yaml")];
  }
  const isWanted = (it) => matchesOwner(me, it) && matchesSearch(it.name, it.user_name);
  const total = h("span.muted", count(all.length, "service"));
  return [heading, filterBar(total, "Filter", me), listCard("services", columns(me), all.filter(isWanted))];
}

export const rate = (perSecond) => number(Number(perSecond.toFixed(perSecond < 100 ? 1 : 0)));
export const latency = (ms) => ms !== null && `${rate(ms)} ms`;

function columns(me) {
  return [
    ["Name", (it) => rowLink(link(["services", it.name]), it.name, it.reason), "wide"],
    ["Status", (it) => badge(it.status)],
    ["Endpoint", (it) => it.endpoint && h("code", it.endpoint)],
    ["Replicas", (it) => `${it.ready_replicas} of ${it.target_num_replicas}`, "number"],
    ["Version", (it) => it.version, "number"],
    ["Requests/s", (it) => rate(it.traffic.requests_per_second), "number"],
    ["p99", (it) => latency(it.traffic.latency_p99_ms), "number"],
    seesOthers(me) && ["User", (it) => it.user_name],
    ["Created", (it) => when(it.created_at)],
  ];
}
