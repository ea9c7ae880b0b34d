// Logs in, and shows the page that the address names.

import { current } from "./core/address.js";
import { h, render } from "./core/dom.js";
import { listenForKeys } from "./core/keyboard.js";
import { keepLoading } from "./core/live.js";
import { identify } from "./core/session.js";
import { applyTheme } from "./core/theme.js";
import { clusterPage } from "./pages/cluster.js";
import { clustersPage } from "./pages/clusters.js";
import { costPage } from "./pages/cost.js";
import { gpusPage } from "./pages/gpus.js";
import { jobPage } from "./pages/job.js";
import { jobsPage } from "./pages/jobs.js";
import { showLogin } from "./pages/login.js";
import { servicePage } from "./pages/service.js";
import { servicesPage } from "./pages/services.js";
import { tokensPage } from "./pages/tokens.js";
import { usersPage } from "./pages/users.js";
import { volumesPage } from "./pages/volumes.js";
import { frame } from "./parts/frame.js";
import { emptyCard } from "./parts/layout.js";
import { notice } from "./parts/status.js";

// A page is a function of {me, name, signal}. It returns `load`, and `view` for what that gives.
const SECTIONS = [
  { id: "clusters", title: "Clusters", key: "c", list: clustersPage, one: clusterPage },
  { id: "jobs", title: "Jobs", key: "j", list: jobsPage, one: jobPage },
  { id: "services", title: "Services", key: "s", list: servicesPage, one: servicePage },
  { id: "volumes", title: "Volumes", key: "v", list: volumesPage },
  { id: "gpus", title: "GPUs", key: "g", list: gpusPage },
  { id: "cost", title: "Cost", key: "o", list: costPage },
  { id: "users", title: "Users", key: "u", list: usersPage },
  { id: "tokens", title: "Tokens", key: "t", list: tokensPage },
];
const EVERY_MS = 2000;

const root = document.getElementById("app");
let me, visit;

function route() {
  const [id = SECTIONS[0].id, name] = current().segments;
  if (visit?.id !== id || visit.name !== name) {
    visit?.stop.abort();
    const stop = new AbortController();
    const section = SECTIONS.find((each) => each.id === id);
    const page = (name === undefined ? section?.list : section?.one)?.({ me, name, signal: stop.signal });
    visit = { id, name, page, stop };
    document.title = [name, section?.title, "skyhop"].filter(Boolean).join(" · ");
    scrollTo(0, 0);
  }
  draw();
  if (visit.page) load(visit);
}

function load(shown) {
  shown.loading?.abort();
  shown.loading = new AbortController();
  keepLoading({
    load: shown.page.load,
    everyMs: shown.page.everyMs ?? EVERY_MS,
    signal: AbortSignal.any([shown.stop.signal, shown.loading.signal]),
    onData(data) {
      Object.assign(shown, { data, error: null });
      draw();
    },
    onError(error) {
      if (error.status === 401) return start("Your session has ended.");
      if (error.status === 403 || error.status === 404) shown.data = undefined;
      shown.error = error;
      draw();
    },
  });
}

function draw() {
  const isLive = !visit.error || [403, 404].includes(visit.error.status);
  const main = h("main", { key: `${visit.id}/${visit.name}`, tabindex: -1 }, content(visit));
  render(root, frame({ sections: SECTIONS, chosen: visit.id, me, isLive }, main));
}

function content({ page, data, error }) {
  if (!page) return emptyCard("search", "There is no such page", "Choose one from the list.");
  if (error?.status === 404) return emptyCard("search", "Not found", error.message);
  if (error?.status === 403) return emptyCard("tokens", "Not yours to see", error.message);
  return [
    error && trouble(error, data),
    data === undefined ? !error && h(".loading", "Loading…") : page.view(data),
  ];
}

function trouble(error, data) {
  const message = error.name === "TimeoutError" ? "The server is slow to answer." : error.message;
  const stale = data === undefined ? "" : " What is shown may be out of date.";
  const remedy = !me.is_team && error.status === 0 ? " If it was stopped, run `skyhop dashboard` again." : "";
  return h(".trouble", notice("bad", message, `Trying again.${stale}${remedy}`));
}

async function start(reason) {
  visit?.stop.abort();
  me = visit = undefined;
  try {
    me = await identify();
  } catch (error) {
    return showLogin(root, error.isAboutLink || error.status !== 401 ? error.message : reason, () => start());
  }
  route();
}

applyTheme();
listenForKeys(SECTIONS);
// A link to log in with may be pasted into a tab that is open already.
addEventListener("hashchange", () => (/^#(code|error)=/.test(location.hash) ? start() : me && route()));
addEventListener("refresh", () => me && route());
addEventListener("loggedout", () => start());
start();
