import { link, param } from "../core/address.js";
import { call, get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { count, now } from "../core/format.js";
import { confirmThen, openDialog, requiredField } from "../parts/dialogs.js";
import { copyable, emptyCard, header, when } from "../parts/layout.js";
import { filterBar, listCard, matchesSearch } from "../parts/lists.js";
import { ROLES, onlyForTeams } from "./users.js";

export function tokensPage({ me }) {
  const load = (signal) =>
    Promise.all([get("tokens", { all_users: me.role === "admin" }, signal), get("users", {}, signal)]);
  return { load: me.is_team ? load : async () => [[], []], view: (data) => view(data, me), everyMs: 5000 };
}

function view([all, users], me) {
  // An admin's page may be about one user, by their whole name. Others only ever get their own tokens.
  const chosen = me.role === "admin" ? param("user").toLowerCase() : "";
  const actions = me.is_team && [
    chosen && h("a.button", { href: link(["tokens"]) }, "Everyone's"),
    h("button.button.primary", { onclick: () => create(me, users, chosen) }, "New token"),
  ];
  const title = chosen ? `Tokens of ${chosen}` : "Tokens";
  const heading = header(title, { about: "What commands and scripts log in with.", actions });
  if (!me.is_team) return [heading, onlyForTeams("tokens", "No tokens are needed")];
  const tokens = all.filter(({ user_name }) => !chosen || user_name === chosen);
  const advice = "Make one to use this server from a terminal or a script.";
  if (!tokens.length) return [heading, emptyCard("tokens", "No tokens", advice)];
  const shown = tokens.filter(({ id, name, user_name }) => matchesSearch(id, name, user_name));
  return [
    heading,
    filterBar(h("span.muted", count(tokens.length, "token")), "Name or user"),
    listCard("tokens", COLUMNS, shown, ({ id }) => id),
  ];
}

const COLUMNS = [
  ["Name", (token) => token.name && h("strong", token.name), "wide"],
  ["ID", (token) => h("code", token.id)],
  ["User", (token) => token.user_name],
  ["Made", (token) => when(token.created_at)],
  ["Last used", (token) => when(token.last_used_at) ?? "never"],
  ["Expires", (token) => (token.expires_at < now() ? "expired" : when(token.expires_at))],
  ["", (token) => h("button.button.small.danger", { onclick: () => revoke(token) }, "Revoke"), "number"],
];

function whose(name, role) {
  const meaning = `, who ${ROLES[role]}.`;
  return ["It logs in as ", h("strong", name), ", with the role ", h("strong", role), meaning];
}

/** An admin's own name is never filled in, since theirs is the token that can do most harm. */
function create(me, users, chosen) {
  const owner = h("p", { role: "status" });
  function showOwner(typed) {
    const user = me.role === "admin" ? users.find(({ name }) => name === typed.toLowerCase()) : me;
    const otherwise = typed ? `There is no user named ${typed}.` : "Choose whose it is.";
    owner.replaceChildren(...(user ? whose(user.name, user.role) : [otherwise]));
  }
  showOwner(chosen);
  const oninput = ({ target }) => showOwner(target.value);
  const names = users.map(({ name }) => h("option", { value: name }));
  const userInput = { name: "user", value: chosen, list: "user-names", autocomplete: "off", oninput };
  const fields = [
    requiredField("Name", { name: "name", maxlength: 100, autocomplete: "off" }, "What it is for."),
    me.role === "admin" && [requiredField("User", userInput), h("datalist", { id: "user-names" }, names)],
    requiredField("Days until it expires", { name: "days", type: "number", value: 90, min: 1, max: 3650 }),
    owner,
  ];
  async function act({ name, user, days }) {
    const { token, record, role } = await post("tokens", { name, user, days: Number(days) });
    const warning = h("p", "Copy it now. The server keeps only its hash, so it cannot be shown again.");
    const content = [h("p", whose(record.user_name, role)), warning, copyable(token)];
    openDialog(`The new token of ${record.user_name}`, content, { dismiss: "Done" });
  }
  openDialog("New token", fields, { act, verb: "Make it" });
}

function revoke({ id, name, user_name }) {
  const consequence = "Whatever logs in with it is refused from now on.";
  const act = () => call("DELETE", path`tokens/${id}`);
  confirmThen(`Revoke ${name || id}, of ${user_name}?`, consequence, "Revoke the token", act);
}
