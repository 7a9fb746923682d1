// What can be done with a job.

import { get, jobPath, post } from "./api.js";
import { button, confirmed, say } from "./controls.js";
import { h } from "./dom.js";
import { bytes } from "./format.js";

export const isFinished = (job) => !["queued", "running"].includes(job.state);

export const maySubmit = (caller) => ["submit", "admin"].includes(caller.role);

/** A link to the job's bundle, or null if that has expired or was purged. */
export async function bundleLink(job, signal) {
  try {
    return (await get(`${jobPath(job.id)}/artifact-link`, { signal })).url;
  } catch (error) {
    if (error.code === "artifact_gone") return null;
    throw error;
  }
}

/** Gives a function that draws the buttons. `changed` is awaited after each action, to show its result. */
export function jobButtons(id, caller, changed) {
  const path = jobPath(id);
  // One key for this page, so that a retry whose answer was lost is not made twice.
  const retryKey = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const send = (action) => () => post(`${path}/${action}`).then(changed);

  async function retry() {
    const job = await post(`${path}/retry`, undefined, { "Idempotency-Key": retryKey });
    location.hash = `#/${jobPath(job.id)}`;
  }

  async function download() {
    const href = await bundleLink({ id });
    if (!href) return changed();
    // With a link, a redirect to a store that is out of reach would put the browser's error page in place of this one.
    document.body.append(h("iframe", { src: href, sandbox: "allow-downloads", hidden: true }));
    const direct = h("a", { href: `${href}&redirect=false`, download: true }, "fetch it through the gateway");
    say("running", "If the download does not start, ", direct, ".");
  }

  async function purge() {
    const question = "Delete this bundle from the store? Every job that shares it loses it, and the next compile builds it again.";
    if (await confirmed(question, "Delete the bundle")) await send("purge")();
  }

  return (job, hasBundle) => {
    const retryButton = button("Retry", retry, { kind: "primary" });
    // Cancel keeps its place when the job ends, so a late click on it never lands on Retry, nor the reverse.
    const cancelButton = button("Cancel", send("cancel"), { kind: "danger", disabled: isFinished(job) });
    const pinButton = job.pinned_by ? button("Unpin", send("unpin")) : button("Pin", send("pin"));
    if (job.state !== "succeeded") return maySubmit(caller) && [isFinished(job) && retryButton, cancelButton];
    return [
      h("a", { class: "button", href: `#/jobs?${new URLSearchParams({ state: "succeeded", compare: id })}` }, "Compare…"),
      hasBundle && caller.role === "admin" && !job.pinned_by && button("Purge", purge, { kind: "danger" }),
      (hasBundle || Boolean(job.pinned_by)) && maySubmit(caller) && pinButton,
      hasBundle
        ? button(`Download (${bytes(job.artifact.size)})`, download, { kind: "primary" })
        : maySubmit(caller) && retryButton,
    ];
  };
}
