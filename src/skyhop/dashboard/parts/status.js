// A state as a badge, and its reason as a notice.

import { h } from "../core/dom.js";
import { icon } from "./icons.js";

const TONES = {
  active: ["RUNNING", "IN_USE", "WINDING_DOWN"],
  good: ["UP", "READY", "SUCCEEDED"],
  waiting: [
    ...["INIT", "PENDING", "SETTING_UP", "STARTING", "RECOVERING", "PROVISIONING", "NOT_READY"],
    ...["REPLICA_INIT", "CONTROLLER_INIT", "NO_REPLICA", "PREEMPTED", "LOST"],
  ],
  bad: ["UNKNOWN", "CONTROLLER_FAILED"],
};
const WORDS = {
  FAILED_DRIVER: "Not started",
  FAILED_NO_RESOURCE: "No resources",
  FAILED_SETUP: "Setup failed",
  FAILED_PRECHECKS: "Checks failed",
  INIT: "Starting",
  CONTROLLER_INIT: "Starting",
  REPLICA_INIT: "Starting",
};

export function tone(status) {
  if (status.startsWith("FAILED")) return "bad";
  return Object.keys(TONES).find((name) => TONES[name].includes(status)) ?? "quiet";
}

export function badge(status) {
  const words = WORDS[status] ?? status[0] + status.slice(1).toLowerCase().replaceAll("_", " ");
  return h("span.badge", { class: tone(status), title: status }, words);
}

/** The server's messages set commands off with backticks. */
export function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? h("code", part) : part));
}

export function notice(kind, title, text) {
  const drawing = icon({ waiting: "waiting", bad: "alert" }[kind] ?? "info");
  const words = h("div", title && h("strong", title), h("p", prose(text)));
  return h(".notice", { class: kind, role: "status" }, drawing, words);
}

export function reasonNotice({ status, reason, hint }) {
  const title = { waiting: "Why it waits", bad: "What went wrong" }[tone(status)];
  const text = `${reason} ${hint}`.trim();
  return text && notice(tone(status), title, text);
}

export function isOver(status) {
  return status.startsWith("FAILED") || status === "SUCCEEDED" || status === "CANCELLED";
}
