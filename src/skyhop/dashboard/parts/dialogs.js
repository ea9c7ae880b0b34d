// Questions and short forms.

import { h } from "../core/dom.js";
import { refresh } from "../core/live.js";

/** With `act`, it is a form. `act` gets its fields, and the dialog then closes or shows the error. */
export function openDialog(title, content, { act, verb, danger, dismiss = act ? "Cancel" : "Close" } = {}) {
  const problem = h("p.problem", { role: "alert" });
  const submit = act && h("button.button", { class: danger ? "danger solid" : "primary" }, verb);
  const close = h("button.button", { type: "button", onclick: () => dialog.close() }, dismiss);

  async function onsubmit(event) {
    event.preventDefault();
    submit.disabled = true;
    try {
      await act(Object.fromEntries(new FormData(event.target)));
      dialog.close();
      refresh();
    } catch (error) {
      problem.textContent = error.message;
      submit.disabled = false;
    }
  }

  const form = h("form", { onsubmit }, h("h2", title), content, problem, h("footer", close, submit));
  const dialog = h("dialog", { "aria-label": title }, form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

export function confirmThen(question, consequence, verb, act) {
  openDialog(question, h("p", consequence), { act, verb, danger: true, dismiss: "Keep it" });
}

export function field(label, control, hint) {
  return h("label.field", h("span", label), control, hint && h("small", hint));
}

export function requiredField(label, properties, hint) {
  return field(label, h("input", { required: true, ...properties }), hint);
}
