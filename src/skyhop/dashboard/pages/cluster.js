import { changed, param } from "../core/address.js";
import { get, path, post } from "../core/api.js";
import { h } from "../core/dom.js";
import { duration, now } from "../core/format.js";
import { mayChange } from "../core/session.js";
import { logSlot } from "../logs/viewer.js";
import { confirmThen } from "../parts/dialogs.js";
import { card, copyable, emptyCard, facts, header, history, when } from "../parts/layout.js";
import { choices, pageStart, pager, rowLink, table } from "../parts/lists.js";
import { badge, isOver, reasonNotice } from "../parts/status.js";
import { autostop, known } from "./clusters.js";

export function clusterPage({ me, name, signal }) {
  const logFor = logSlot(signal);
  return {
    load: (signal) => get(path`dashboard/clusters/${name}`, { offset: pageStart() }, signal),
    view: (page) => view(page, me, logFor),
  };
}

function view({ id, cluster, jobs, total_jobs, events }, me, logFor) {
  const showsEvents = param("tab") === "events";
  const job = jobs.find(({ job_id }) => String(job_id) === param("job")) ?? jobs[0];
  const log = logFor(job && !showsEvents && { cluster_id: id, name: job.job_id });
  const mayEnter = cluster.status === "UP" && mayChange(me, cluster.user_name);
  const actions = mayEnter && copyable(`skyhop ssh ${cluster.name}`);
  const queue = table(columns(cluster, me), jobs, (row) => row.job_id, job);
  const command = `skyhop exec ${cluster.name} task.yaml`;
  const idle = emptyCard("jobs", "No jobs here", "Run one on these nodes.", command);
  const tabs = { "": job ? `Log of job ${job.job_id}` : "Log", events: "Events" };
  return [
    header(cluster.name, { under: ["Clusters", "clusters"], beside: badge(cluster.status), actions }),
    reasonNotice(cluster),
    facts([
      ["Resources", known(cluster.resources_str)],
      ["Where", known(cluster.infra)],
      ["User", cluster.user_name],
      ["Workspace", cluster.workspace !== "default" && cluster.workspace],
      ["Launched", when(cluster.launched_at)],
      ["Autostop", autostop(cluster) || "Off"],
      ["Head", cluster.handle?.head_ip],
    ]),
    job && card("Queue", [h(".queue", queue), pager(total_jobs)]),
    h(".filters", choices("tab", "Show", Object.entries(tabs))),
    showsEvents ? h(".card", history(events)) : (log ?? idle),
  ];
}

function columns(cluster, me) {
  const mayCancel = (job) => !isOver(job.status) && mayChange(me, cluster.user_name);
  const open = ({ job_id }) => changed({ job: job_id, tab: "", page: param("page") });
  return [
    ["ID", (job) => job.job_id, "id"],
    ["Name", (job) => rowLink(open(job), job.name ?? `job ${job.job_id}`, job.reason), "wide"],
    ["Status", (job) => badge(job.status)],
    ["Resources", (job) => job.resources],
    ["Submitted", (job) => when(job.submitted_at)],
    ["Ran for", (job) => job.start_at && duration((job.end_at ?? now()) - job.start_at), "number"],
    ["", (job) => (mayCancel(job) ? cancelButton(job) : " "), "number"],
  ];
}

function cancelButton({ job_id, cluster_name }) {
  const request_id = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const cancel = () => post("clusters/cancel", { caller: { request_id }, cluster_name, job_ids: [job_id] });
  const onclick = () =>
    confirmThen(`Cancel job ${job_id}?`, "The cluster stays up.", "Cancel the job", cancel);
  return h("button.button.small.danger", { onclick }, "Cancel");
}
