import { link, param } from "../core/address.js";
import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { seesOthers } from "../core/session.js";
import { emptyCard, header, when } from "../parts/layout.js";
import { choices, filterBar, listCard, matchesOwner, matchesSearch, rowLink } from "../parts/lists.js";
import { badge } from "../parts/status.js";

const GROUPS = {
  "": ["All", () => true],
  up: ["Up", ({ status }) => status === "UP"],
  starting: ["Starting", ({ status }) => status === "INIT" || status === "PENDING"],
  stopped: ["Stopped", ({ status }) => status === "STOPPED" || status === "AUTOSTOPPING"],
};

export function clustersPage({ me }) {
  return { load: (signal) => get("clusters", { all_users: true }, signal), view: (all) => view(all, me) };
}

function view(all, me) {
  const heading = header("Clusters", { about: "Nodes that stay up between jobs, to develop and debug on." });
  if (!all.length) {
    const jobs = h("a", { href: "#/jobs" }, "Jobs");
    const text = ["Launch one, and it appears here. Work that runs unattended is under ", jobs, "."];
    return [heading, emptyCard("clusters", "No clusters", text, "skyhop launch -c dev task.yaml")];
  }
  const owned = all.filter((it) => matchesOwner(me, it));
  const [, isInGroup] = GROUPS[Object.hasOwn(GROUPS, param("status")) ? param("status") : ""];
  const isSought = (it) => matchesSearch(it.name, it.infra, it.resources_str, it.user_name);
  const shown = owned.filter(isInGroup).filter(isSought);
  const groups = Object.entries(GROUPS).map(([id, [label, test]]) => [id, label, owned.filter(test).length]);
  return [
    heading,
    filterBar(choices("status", "Status", groups), "Filter", me),
    listCard("clusters", columns(me), shown, ({ name, launched_at }) => `${name} ${launched_at}`),
  ];
}

export function autostop({ autostop, to_down }) {
  return autostop >= 0 && `${to_down ? "Down" : "Stop"} after ${autostop} min idle`;
}

/** The value, or nothing for the dash that the server writes until a cluster has a place. */
export const known = (text) => text !== "-" && text;

function columns(me) {
  return [
    ["Name", (it) => rowLink(link(["clusters", it.name]), it.name, it.reason), "wide"],
    ["Status", (it) => badge(it.status)],
    ["Resources", (it) => known(it.resources_str)],
    ["Where", (it) => known(it.infra)],
    seesOthers(me) && ["User", (it) => it.user_name],
    ["Autostop", autostop],
    ["Launched", (it) => when(it.launched_at)],
  ];
}
