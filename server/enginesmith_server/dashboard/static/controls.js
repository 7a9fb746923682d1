// Buttons that change something, the question before a destructive one, and the message about what came of it.

import { ApiError } from "./api.js";
import { capitalised, h } from "./dom.js";

const message = document.getElementById("message");

export function clearMessage() {
  message.hidden = true;
}

/** Show a message at the foot of the window, wherever the page is scrolled to. */
export function say(tone, ...content) {
  message.className = `problem ${tone}`;
  message.replaceChildren(h("p", {}, content), h("button", { class: "quiet", onclick: clearMessage }, "Dismiss"));
  message.hidden = false;
}

/** The second click of a double-click is ignored, since the first may have put another button there. */
export function button(text, act, { kind, key = text, disabled = false } = {}) {
  const onclick = async ({ currentTarget, detail: clicks }) => {
    if (disabled || clicks > 1 || currentTarget.ariaBusy) return;
    currentTarget.ariaBusy = "true";
    clearMessage();
    try {
      await act();
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      const advice = error.status ? "" : " It may or may not have got the request, which is safe to repeat.";
      say("failed", h("strong", {}, `${key.split(" ")[0]} failed. `), `${capitalised(error.message)}.${advice}`);
    } finally {
      currentTarget.ariaBusy = null;
    }
  };
  return h("button", { type: "button", class: kind, "data-key": key, "aria-disabled": disabled && "true", onclick }, text);
}

/** Whether the user agrees to `question`, by the button named `answer`. */
export function confirmed(question, answer) {
  return new Promise((resolve) => {
    const choice = (text, value, attributes) =>
      h("button", { ...attributes, onclick: ({ detail: clicks }) => clicks > 1 || dialog.close(value) }, text);
    const onclose = () => {
      dialog.remove();
      resolve(dialog.returnValue === "yes");
    };
    const dialog = h("dialog", { class: "card", "aria-label": answer, onclose },
      h("p", {}, question),
      h("div", { class: "actions" }, choice("Go back", "no", { autofocus: true }), choice(answer, "yes", { class: "danger" })));
    document.querySelector("main").append(dialog);
    dialog.showModal();
  });
}
