// Calls to the server. Addresses are relative, so that a proxy's path prefix needs no setting.

import { noteServerTime } from "./format.js";

const ROOT = new URL("../api/v1/", document.baseURI);
// A session needs this proof beside its cookie: a cookie goes to every port of a host, and storage does not.
const PROOF_KEY = `skyhop session ${ROOT.pathname}`;
// A browser waits for minutes on a connection that has gone silent. Pages ask again after a failure.
const SILENCE_MS = 25_000;

export class ApiError extends Error {
  /** `status` is 0 when the server could not be reached. */
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export const proof = {
  get: () => localStorage.getItem(PROOF_KEY),
  set: (value) => localStorage.setItem(PROOF_KEY, value),
  forget: () => localStorage.removeItem(PROOF_KEY),
};

/** A tag for paths, whose values stay data: path`clusters/${name}/jobs`. */
export function path(fixed, ...values) {
  return String.raw(fixed, ...values.map(encodeURIComponent));
}

export const get = (where, query, signal) => call("GET", where, { query, signal });
export const post = (where, body, signal) => call("POST", where, { body, signal });

export function address(where, query = {}) {
  const url = new URL(where, ROOT);
  for (const [name, value] of Object.entries(query)) {
    if (value !== undefined && value !== null) url.searchParams.set(name, value);
  }
  return url;
}

/** Whether it is the server's own 503, which says why in plain text. A proxy's is a page. */
function isUnavailable({ status, headers }) {
  return status === 503 && headers.get("Content-Type")?.startsWith("text/plain");
}

export async function call(method, where, { query, body, signal } = {}) {
  const url = address(where, query);
  const headers = { "Content-Type": "application/json", "X-Skyhop-CSRF": proof.get() ?? "" };
  const limit = new AbortController();
  const giveUp = () => limit.abort();
  const timer = setTimeout(giveUp, SILENCE_MS);
  signal?.addEventListener("abort", giveUp);
  let response, answer;
  try {
    signal?.throwIfAborted();
    const options = { method, headers, signal: limit.signal, body: JSON.stringify(body), cache: "no-store" };
    response = await fetch(url, options);
    noteServerTime(response.headers.get("Date"));
    answer = isUnavailable(response) ? { message: await response.text() } : await response.json();
  } catch {
    signal?.throwIfAborted();
    const proxyNote = response ? ` A proxy before it said: HTTP ${response.status}.` : "";
    throw new ApiError(`The server does not answer.${proxyNote}`, 0);
  } finally {
    clearTimeout(timer);
    signal?.removeEventListener("abort", giveUp);
  }
  if (!response.ok) throw new ApiError(answer?.message ?? `HTTP ${response.status}`, response.status);
  return answer;
}
