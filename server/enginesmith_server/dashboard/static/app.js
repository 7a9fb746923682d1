// The frame around the views: addresses, the theme, signing in, and the outage banner.

import { connection, token } from "./api.js";
import { card, empty, h } from "./dom.js";
import { refreshTimes } from "./format.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { overviewView } from "./overview.js";

const THEME_KEY = "enginesmith.theme";
const main = document.querySelector("main");
const [outage, signOut, themeButton] = ["outage", "sign-out", "theme"].map((id) => document.getElementById(id));
let current = new AbortController();

/** Stop the view that is showing, and give the next one the signal that will stop it in turn. */
function open(title, section) {
  current.abort();
  current = new AbortController();
  document.title = `${title} · Enginesmith`;
  signOut.hidden = !token.get();
  for (const link of document.querySelectorAll("nav a")) link.ariaCurrent = link.dataset.view === section ? "page" : null;
  return current.signal;
}

function refused(error) {
  open(error.status === 404 ? "Not found" : "Refused");
  const title = error.status === 404 ? "Not found" : "The gateway refused this";
  main.replaceChildren(card(null, empty(title, error.message, h("br"), h("a", { href: "#/jobs" }, "See all jobs"))));
}

function route() {
  const address = new URL(location.hash.slice(1), location.origin);
  const [section, id] = address.pathname.split("/").slice(1);
  if (section === "jobs" && id) main.replaceChildren(...jobView(id, open("Job", "jobs"), refused));
  else if (section === "jobs") main.replaceChildren(...jobsView(address.searchParams, open("Jobs", "jobs"), refused));
  else if (!section) main.replaceChildren(...overviewView(open("Overview", "overview"), refused));
  else refused({ status: 404, message: "There is no page at this address." });
}

function askForToken() {
  const wasRefused = Boolean(token.get());
  token.clear();
  open("Sign in");
  outage.hidden = true;
  const field = h("input", { id: "token", type: "password", required: true, pattern: " *[!-~]+ *", autocomplete: "off" });
  const submit = (event) => {
    event.preventDefault();
    token.set(field.value.trim());
    route();
  };
  const form = h("form", { class: "card sign-in", onsubmit: submit },
    h("h1", {}, "Sign in"),
    h("p", { class: "muted" }, "This gateway needs an access token. An admin makes one with ",
      h("code", {}, "enginesmith token create"), ". It is kept in this tab only."),
    h("label", { for: "token" }, "Token"),
    field,
    wasRefused && h("p", { class: "problem", role: "alert" }, "That token was refused. It may have been revoked."),
    h("button", { class: "primary" }, "Sign in"));
  main.replaceChildren(form);
  field.focus();
}

function applyTheme() {
  const preferred = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = localStorage.getItem(THEME_KEY) ?? preferred;
  document.documentElement.dataset.theme = theme;
  themeButton.textContent = theme === "dark" ? "Light" : "Dark";
  themeButton.ariaLabel = `Switch to the ${themeButton.textContent.toLowerCase()} theme`;
}

themeButton.addEventListener("click", () => {
  localStorage.setItem(THEME_KEY, themeButton.textContent.toLowerCase());
  applyTheme();
});
signOut.addEventListener("click", () => {
  token.clear();
  route();
});
connection.addEventListener("unauthorized", askForToken);
connection.addEventListener("outage", ({ detail }) => {
  const text = detail ? `${detail}. What you see may be out of date; retrying.` : "";
  if (outage.textContent !== text) outage.textContent = text;
  outage.hidden = !detail;
});
addEventListener("hashchange", () => {
  scrollTo(0, 0);
  main.focus({ preventScroll: true });
  route();
});
setInterval(refreshTimes, 1000);
applyTheme();
route();
