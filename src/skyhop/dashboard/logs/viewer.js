// A log with its controls: search, position and following.

import { param, replace } from "../core/address.js";
import { get, path } from "../core/api.js";
import { h, render, slot } from "../core/dom.js";
import { bytes } from "../core/format.js";
import { inView, pause } from "../core/live.js";
import { icon } from "../parts/icons.js";
import { searchField } from "../parts/lists.js";
import { Pane } from "./pane.js";
import { Search } from "./search.js";

const SLIDER_FROM_BYTES = 200_000;
const BETWEEN_READS_MS = 300;

/** Returns a function that gives the place for a log, and keeps that log's viewer until another is asked for. */
export function logSlot(pageSignal) {
  let viewer, stop;
  return (log) => {
    const where = log ? path`dashboard/logs/${log.cluster_id}/${log.name}` : undefined;
    if (viewer?.path !== where) {
      stop?.abort();
      stop = new AbortController();
      viewer = where && new Viewer(where, AbortSignal.any([pageSignal, stop.signal]));
    }
    viewer?.seek(param("find"));
    return viewer && slot(viewer.element);
  };
}

class Viewer {
  element = h(".log");
  #search = null;
  #isLive = null; // not known yet
  #problem = "";
  #typing = 0;

  constructor(where, signal) {
    Object.assign(this, { path: where, signal });
    this.pane = new Pane(where, signal, this.#draw, this.#fail);
    this.#draw();
    this.#watch();
  }

  seek(text) {
    if (text === (this.#search?.text ?? "")) return;
    this.#search?.drop();
    const show = (offset) => this.pane.showMatch(offset);
    this.#search = text ? new Search(this.path, text, this.signal, show, this.#draw) : null;
    this.pane.mark(text);
    this.#search?.scan(Infinity).catch(this.#fail);
    this.#draw();
  }

  async #watch() {
    let seen, removedBefore;
    while (!this.signal.aborted && this.#isLive !== false) {
      try {
        const { size, is_live, removed } = await get(`${this.path}/size`, { seen }, this.signal);
        [seen, this.#problem] = [size, ""];
        const { pane } = this;
        if (removed !== (removedBefore ?? removed)) {
          await (pane.following ? pane.showEnd() : pane.showNear(pane.position));
        }
        removedBefore = removed;
        await pane.grown(size);
        this.#search?.scan(size).catch(this.#fail);
        // A finished log is asked for again only if it could not be read.
        this.#isLive = is_live || Boolean(this.#problem);
        if (this.#problem) seen = undefined;
        this.#draw();
      } catch (error) {
        this.#fail(error);
        if (error.status === 403 || error.status === 404) return;
        seen = undefined;
      }
      await pause(this.#problem ? 2000 : BETWEEN_READS_MS, this.signal);
      await inView(this.signal);
    }
  }

  #fail = (error) => {
    if (error.name === "AbortError") return;
    this.#problem = error.message;
    this.#draw();
  };

  #draw = () => {
    const { pane } = this;
    const nothing = { true: "No output yet. It appears here as it is written.", false: "It wrote nothing." };
    render(
      this.element,
      h(".log-bar", this.#searchControls(), h(".spacer"), this.#positionControls()),
      this.#problem && h(".log-problem", { role: "alert" }, this.#problem),
      !pane.size && !this.#problem && h(".log-nothing", nothing[this.#isLive]),
      slot(pane.element),
    );
  };

  #searchControls() {
    const step = (by) => this.#search?.step(by).catch(this.#fail);
    const oninput = ({ target }) => {
      clearTimeout(this.#typing);
      const find = () => this.signal.aborted || replace({ find: target.value, page: param("page") });
      this.#typing = setTimeout(find, 250);
    };
    const onkeydown = ({ key, shiftKey }) => key === "Enter" && step(shiftKey ? -1 : 1);
    return [
      searchField("Search the log", param("find"), { oninput, onkeydown }),
      this.#search && [
        button("up", "Previous match", "p", () => step(-1)),
        button("down", "Next match", "n", () => step(1)),
        h("span.matches", { role: "status" }, this.#search.summary),
      ],
    ];
  }

  #positionControls() {
    const { pane } = this;
    const onchange = ({ target }) => {
      if (target.value === target.max) pane.showEnd();
      else pane.showNear((pane.size * target.value) / target.max);
    };
    const value = Math.round((1000 * pane.position) / (pane.size || 1));
    const slider = { type: "range", max: 1000, value, onchange, "aria-label": "Position" };
    return [
      pane.size > SLIDER_FROM_BYTES && h("input.position", slider),
      h("span.size", bytes(pane.size)),
      this.#isLive && pane.following && !this.#problem && h("span.following", "Following"),
      button("start", "Go to the start", "s", () => pane.showNear(0)),
      button("end", "Follow the end", "f", () => pane.showEnd()),
    ];
  }
}

function button(drawing, label, key, onclick) {
  const names = { title: `${label} (${key})`, "aria-label": label, "aria-keyshortcuts": key };
  return h("button.plain", { key, onclick, ...names }, icon(drawing));
}
