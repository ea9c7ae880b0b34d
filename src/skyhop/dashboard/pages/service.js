import { changed, param } from "../core/address.js";
import { ApiError, get } from "../core/api.js";
import { h } from "../core/dom.js";
import { logSlot } from "../logs/viewer.js";
import { figures } from "../parts/charts.js";
import { card, copyable, empty, facts, header, when } from "../parts/layout.js";
import { pagedTable, rowLink } from "../parts/lists.js";
import { badge, reasonNotice } from "../parts/status.js";
import { known } from "./clusters.js";
import { latency, rate } from "./services.js";

export function servicePage({ name, signal }) {
  const logFor = logSlot(signal);
  return {
    async load(signal) {
      const found = (await get("services", { name, all_users: true }, signal)).find((it) => it.name === name);
      if (!found) throw new ApiError(`There is no service ${name}.`, 404);
      return found;
    },
    view: (service) => view(service, logFor),
  };
}

function view(service, logFor) {
  const { traffic, replica_info: replicas, ready_replicas: ready, target_num_replicas: target } = service;
  const chosen =
    replicas.find(({ replica_id }) => String(replica_id) === param("replica")) ??
    replicas.find(({ log }) => log);
  const log = logFor(chosen?.log);
  const outlook = target ? "They are about to start." : "One starts when a request comes.";
  const rows = pagedTable("replicas", COLUMNS, replicas, (row) => row.replica_id, chosen);
  const list = replicas.length ? h(".queue", rows) : empty("services", "No replicas", outlook);
  const { latency_p50_ms: p50, latency_p99_ms: p99 } = traffic;
  const actions = service.endpoint && copyable(service.endpoint);
  return [
    header(service.name, { under: ["Services", "services"], beside: badge(service.status), actions }),
    reasonNotice(service),
    figures([
      ["Replicas", `${ready} ready`, `of ${target}`],
      ["Requests", rate(traffic.requests_per_second), `a second, ${traffic.in_flight} in flight`],
      ["Errors", rate(traffic.errors_per_second), "a second"],
      ["Median latency", latency(p50) || "–", p99 && `p99 ${latency(p99)}`],
    ]),
    facts([
      ["Version", service.version],
      ["Serving", service.active_versions.map((version) => `v${version}`).join(", ")],
      ["Scaling", service.policy],
      ["Balancing", service.load_balancing_policy],
      ["User", service.user_name],
      ["Created", when(service.created_at)],
    ]),
    card("Replicas", list),
    log && [h("h2", `Log of replica ${chosen.replica_id}`), log],
  ];
}

const linkTo = ({ replica_id }) => changed({ replica: replica_id, page: param("page") });

const COLUMNS = [
  ["ID", (it) => it.replica_id, "id"],
  ["Name", (it) => rowLink(linkTo(it), it.name, it.reason), "wide"],
  ["Status", (it) => badge(it.status)],
  ["Version", (it) => it.version, "number"],
  ["Resources", (it) => known(it.resources_str)],
  ["Where", (it) => known(it.infra)],
  ["In flight", (it) => String(it.in_flight), "number"],
  ["Launched", (it) => when(it.launched_at)],
];
