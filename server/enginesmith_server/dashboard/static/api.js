// The public REST API, and the polling that keeps a view current.

const TOKEN_KEY = "enginesmith.token";
const RETRY_MS = 2000;
const PATIENCE_MS = 10000;
export const WAIT_SECONDS = 20;

/** Emits `unauthorized` when a token is needed, and `outage` (detail: the reason, or null) as the gateway goes and comes. */
export const connection = new EventTarget();

export const token = {
  get: () => sessionStorage.getItem(TOKEN_KEY),
  set: (value) => sessionStorage.setItem(TOKEN_KEY, value),
  clear: () => sessionStorage.removeItem(TOKEN_KEY),
};

export class ApiError extends Error {
  constructor(status, problem) {
    super([problem.detail ?? `The gateway answered ${status}`, problem.hint].filter(Boolean).join(". "));
    this.status = status;
  }
}

async function request(path, { method = "GET", query = {}, etag, signal } = {}) {
  const headers = {};
  if (token.get()) headers.Authorization = `Bearer ${token.get()}`;
  if (etag) headers["If-None-Match"] = etag;
  const search = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null && value !== ""));
  const timeout = AbortSignal.timeout(PATIENCE_MS + 1000 * (query.wait ?? 0));
  const options = { method, headers, cache: "no-store", signal: AbortSignal.any([timeout, signal ?? timeout]) };
  const response = await fetch(`v1/${path}?${search}`, options);
  if (response.ok || response.status === 304) return response;
  if (response.status === 401) connection.dispatchEvent(new Event("unauthorized"));
  throw new ApiError(response.status, await response.json().catch(() => ({})));
}

export const get = async (path, options) => (await request(path, options)).json();

export const post = (path) => get(path, { method: "POST" });

/** A function that fetches `path`, and gives the last answer again while its ETag holds. */
export function resource(path, signal, query = {}) {
  let etag, body;
  return async () => {
    const response = await request(path, { query, etag, signal });
    if (response.status !== 304) [etag, body] = [response.headers.get("ETag"), await response.json()];
    return body;
  };
}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

const reportOutage = (detail) => connection.dispatchEvent(new CustomEvent("outage", { detail }));

/** Call `step` until it returns false or `signal` aborts, riding out outages. A refusal ends it, through `refused`. */
export async function poll(signal, pauseMs, step, refused) {
  while (!signal.aborted) {
    let pause = pauseMs;
    try {
      const again = await step();
      reportOutage(null);
      if (again === false) return;
    } catch (error) {
      if (signal.aborted) return;
      if (error.status < 500 && error.status !== 429) return refused(error);
      reportOutage(error instanceof ApiError ? error.message : "The gateway is not answering");
      pause = RETRY_MS;
    }
    // A hidden tab asks for nothing, which leaves the browser's few connections to the visible one.
    do await sleep(pause);
    while (document.hidden && !signal.aborted);
  }
}
