// A scrolling window on a log of any size. Only the pieces near what is in view are held.

import { get } from "../core/api.js";
import { h } from "../core/dom.js";
import { sum } from "../core/format.js";
import { drawLines } from "./lines.js";

const MARGIN_PX = 600;
const MAX_LINES = 2000;
const MAX_BYTES = 1 << 20;
// A follower that is further behind skips to the end.
const SKIP_BYTES = 128 << 10;

export class Pane {
  size = 0;
  following = true;
  #pieces = [];
  #readTo = 0;
  #sought = "";
  #work = Promise.resolve();
  #isFilling = false;
  #leftAt = 0; // the scroll position that this code, not the user, last chose
  #held = h("div");
  #unfinished = h("div");
  element = h(".log-text", { tabindex: 0, role: "region", "aria-label": "Log" });

  constructor(path, signal, onChange, onError) {
    Object.assign(this, { path, signal, onChange, onError });
    this.element.append(this.#held, this.#unfinished);
    this.element.addEventListener("scroll", () => this.#scrolled());
    new ResizeObserver(() => this.following && this.#scrollBy(this.#below())).observe(this.element);
  }

  /** Roughly the byte at the top of the view. */
  get position() {
    if (this.following || !this.#pieces.length) return this.size;
    const { start } = this.#pieces[0];
    return start + ((this.#readTo - start) * this.element.scrollTop) / (this.element.scrollHeight || 1);
  }

  grown(size) {
    if (size < this.#readTo) return this.showEnd(); // it is being copied again
    this.size = size;
    return this.#queue(() => this.#fill());
  }

  showEnd() {
    return this.#jump({}, true);
  }

  showNear(offset) {
    return this.#jump({ near: Math.floor(offset) }, false);
  }

  /** `offset` is where a line starts. */
  showMatch(offset) {
    return this.#jump({ start: offset }, false, (line) => {
      line.classList.add("current");
      const { top } = (line.querySelector("mark") ?? line).getBoundingClientRect();
      this.#scrollBy(top - this.element.getBoundingClientRect().top - this.element.clientHeight / 3);
    });
  }

  mark(sought) {
    this.#sought = sought;
    this.#pieces.forEach((piece, index) => this.#draw(piece, this.#pieces[index - 1]));
  }

  #queue(step) {
    this.#work = this.#work
      .then(step)
      .then(this.onChange, (error) => this.signal.aborted || this.onError(error));
    return this.#work;
  }

  #jump(query, following, withFirstLine) {
    return this.#queue(async () => {
      this.following = following;
      const piece = await this.#read(query);
      this.#restart(piece);
      const first = piece.element.firstChild ?? this.#unfinished.firstChild;
      await this.#fill();
      if (first) withFirstLine?.(first);
    });
  }

  #scrolled() {
    if (Math.abs(this.element.scrollTop - this.#leftAt) < 1) return;
    this.#leftAt = this.element.scrollTop;
    // A follower stays one while output that is not yet read arrives.
    this.following = this.#below() < 4 && (this.following || this.#readTo >= this.size);
    if (this.#isFilling) return;
    this.#isFilling = true;
    this.#queue(() => this.#fill().finally(() => (this.#isFilling = false)));
  }

  async #fill() {
    while (this.element.isConnected) {
      const [first, last] = [this.#pieces[0], this.#pieces.at(-1)];
      const behind = this.size - this.#readTo;
      if (!first || (this.following && behind > SKIP_BYTES)) this.#restart(await this.#read({}));
      else if (first.start > 0 && this.element.scrollTop < MARGIN_PX) {
        this.#prepend(await this.#read({ end: first.start }));
      } else if (behind > 0 && (this.following || this.#below() < MARGIN_PX)) {
        this.#append(await this.#read({ start: last.end }));
      } else return;
    }
  }

  async #read(query) {
    const piece = await get(this.path, query, this.signal);
    this.size = piece.size;
    return { ...piece, element: h("div") };
  }

  #draw(piece, before) {
    const { elements, style } = drawLines(piece.text, this.#sought, before?.style);
    piece.style = style;
    piece.element.replaceChildren(...elements);
  }

  #restart(piece) {
    this.#pieces = [];
    this.#held.replaceChildren();
    this.#scrollBy(-this.element.scrollTop);
    this.#append(piece);
  }

  #append(piece) {
    this.#draw(piece, this.#pieces.at(-1));
    if (piece.text || !this.#pieces.length) {
      this.#pieces.push(piece);
      this.#held.append(piece.element);
    }
    this.#readTo = piece.unfinished ? piece.size : piece.end;
    this.#unfinished.replaceChildren(...drawLines(piece.unfinished, this.#sought, piece.style).elements);
    if (this.following) this.#scrollBy(this.#below());
    while (this.#canDrop(this.#pieces[0], this.element.scrollTop)) {
      this.#keepingPlace(() => this.#pieces.shift().element.remove());
    }
  }

  #prepend(piece) {
    this.#draw(piece);
    this.#pieces.unshift(piece);
    this.#keepingPlace(() => this.#held.prepend(piece.element));
    while (this.#canDrop(this.#pieces.at(-1), this.#below())) {
      this.#pieces.pop().element.remove();
      this.#unfinished.replaceChildren();
      this.#readTo = this.#pieces.at(-1).end;
    }
  }

  #canDrop(piece, outOfViewPx) {
    const lines = sum(this.#pieces, ({ element }) => element.childElementCount);
    const isFull = lines > MAX_LINES || this.#readTo - this.#pieces[0].start > MAX_BYTES;
    return isFull && outOfViewPx - piece.element.offsetHeight > 2 * MARGIN_PX;
  }

  #keepingPlace(changeAbove) {
    const below = this.#below();
    changeAbove();
    this.#scrollBy(this.#below() - below);
  }

  #below() {
    return this.element.scrollHeight - this.element.scrollTop - this.element.clientHeight;
  }

  #scrollBy(pixels) {
    this.element.scrollTop += pixels;
    this.#leftAt = this.element.scrollTop;
  }
}
