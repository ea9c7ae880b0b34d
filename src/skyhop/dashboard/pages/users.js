import { link } from "../core/address.js";
import { call, get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { count } from "../core/format.js";
import { meter } from "../parts/charts.js";
import { confirmThen, field, openDialog, requiredField } from "../parts/dialogs.js";
import { card, emptyCard, header, when } from "../parts/layout.js";
import { filterBar, listCard, matchesSearch, table } from "../parts/lists.js";

const KINDS = { person: "Person", service: "Service account", oidc: "Single sign-on" };
export const ROLES = {
  user: "runs and sees their own work",
  viewer: "sees everyone's work and changes nothing",
  admin: "does everything",
};

export function usersPage({ me }) {
  const load = (signal) => Promise.all([get("users", {}, signal), get("workspaces", {}, signal)]);
  return { load: me.is_team ? load : async () => null, view: (data) => view(data, me), everyMs: 5000 };
}

export function onlyForTeams(drawing, title) {
  const text = "This server is yours alone. A team's server has logins, roles and quotas.";
  return emptyCard(drawing, title, text, "skyhop api start --deploy");
}

function view(data, me) {
  const isAdmin = me.is_team && me.role === "admin";
  const actions = isAdmin && h("button.button.primary", { onclick: add }, "Add a user");
  const about = "Who may use this server, and how many GPUs they hold.";
  const heading = header("Users", { about, actions });
  if (!me.is_team) return [heading, onlyForTeams("users", "No other users")];
  const [users, workspaces] = data;
  const shown = users.filter(({ name, role, kind }) => matchesSearch(name, role, KINDS[kind]));
  const total = isAdmin ? count(users.length, "user") : "Only an admin sees the other users.";
  return [
    heading,
    filterBar(h("span.muted", total), "Filter"),
    listCard("users", columns(me, isAdmin), shown),
    workspaces.length > 1 && card("Workspaces", table(WORKSPACE_COLUMNS, workspaces)),
  ];
}

function gpus({ gpus_used: used, gpu_quota: quota }) {
  return quota === null ? String(used) : h("span.quota", `${used} of ${quota}`, meter(used / quota));
}

function columns(me, isAdmin) {
  const isMe = (user) => user.name === me.name;
  const controls = (user) => [
    h("a.button.small", { href: link(["tokens"], { user: user.name }) }, "Tokens"),
    h("button.button.small", { onclick: () => changeRole(user) }, "Change role"),
    h("button.button.small.danger", { onclick: () => remove(user), disabled: isMe(user) }, "Remove"),
  ];
  return [
    ["Name", (user) => [h("strong", user.name), isMe(user) && h("span.tag", "you")], "wide"],
    ["Role", (user) => user.role],
    ["Kind", (user) => KINDS[user.kind]],
    ["GPUs", gpus],
    ["Added", (user) => when(user.created_at)],
    isAdmin && ["", (user) => h(".actions", controls(user)), "number"],
  ];
}

const WORKSPACE_COLUMNS = [
  ["Name", (it) => h("strong", it.name)],
  ["Members", (it) => (it.private ? it.members.join(", ") : "Everyone"), "wide"],
  ["Back ends", (it) => it.backends.join(", "), "wide"],
  ["GPUs", gpus],
];

function roleField(chosen) {
  const option = ([value, text]) => h("option", { value, selected: value === chosen }, `${value}: ${text}`);
  return field("Role", h("select", { name: "role" }, Object.entries(ROLES).map(option)));
}

function add() {
  const kinds = ["person", "service"].map((value) => h("option", { value }, KINDS[value]));
  const hint = "They log in with a token, which you make under Tokens.";
  const fields = [
    requiredField("Name", { name: "name", autocomplete: "off" }),
    field("Kind", h("select", { name: "kind" }, kinds), hint),
    roleField("user"),
  ];
  const act = ({ name, role, kind }) => post("users", { name, role, service_account: kind === "service" });
  openDialog("Add a user", fields, { act, verb: "Add" });
}

function changeRole({ name, role }) {
  const act = (body) => call("PUT", path`users/${name}/role`, { body });
  openDialog(`The role of ${name}`, roleField(role), { act, verb: "Save" });
}

function remove({ name }) {
  const consequence = "Their tokens stop working. Their clusters and jobs go on.";
  confirmThen(`Remove ${name}?`, consequence, "Remove the user", () => call("DELETE", path`users/${name}`));
}
