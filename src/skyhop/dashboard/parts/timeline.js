// A job's attempts, each as a bar on one axis of time: thin while it waits, full while it runs.

import { h } from "../core/dom.js";
import { clock, count, duration } from "../core/format.js";
import { badge, isOver, prose, tone } from "./status.js";

export function timeline({ tasks, attempts, outcome, now }, chosen, linkTo) {
  const from = tasks[0].submitted_at;
  const isDone = isOver(outcome.status);
  const to = Math.max(...attempts.map(({ ended_at }) => ended_at ?? now), isDone ? from : now);
  // A node's clock may differ from the server's.
  const share = (at) => `${Math.min(100, Math.max(0, (100 * (at - from)) / (to - from || 1))).toFixed(2)}%`;
  const bar = (kind, start, end) =>
    h("span.bar", { class: kind, vars: { from: share(start), to: share(end) } });

  function row(attempt) {
    const { number, task_id, made_at, started_at, status, reason, infra, restarts } = attempt;
    const end = attempt.ended_at ?? to;
    const note = [infra !== "-" && infra, restarts && `restarted there ${count(restarts, "time")}`, reason];
    const text = note.filter(Boolean).join(" · ");
    const marks = { "data-row": true, "aria-current": attempt === chosen && "true" };
    const running = started_at && bar(tone(status), started_at, end);
    return h(
      "a.attempt",
      { key: `${task_id}.${number}`, href: linkTo(attempt), ...marks },
      h("strong", tasks.length > 1 ? `${tasks[task_id].task_name} ${number}` : `Attempt ${number}`),
      h("span", badge(status)),
      h("span.note", { title: text }, prose(text)),
      h("span.track", bar("before", made_at, started_at ?? end), running),
      h("span.number", started_at ? duration(end - started_at) : "–"),
    );
  }

  const axis = h(".axis", h("span", h("time", clock(from)), h("time", isDone ? clock(to) : "now")));
  return h(".timeline", h(".attempts", attempts.map(row)), axis);
}
