// Calls to the server. Pictures and videos are fetched as blobs, since a src attribute cannot carry the key,
// and a key in a URL or a cookie would reach logs, or other servers on this host.

import { byId, element } from "./dom.js";

const KEY = "anyreel.key";
let asking = null;

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

function askForKey(wasWrong) {
  const dialog = byId("unlock");
  asking ??= new Promise((resolve) => {
    byId("key-problem").textContent = wasWrong ? "That key is not the server's." : "";
    byId("key").value = "";
    dialog.showModal();
    dialog.onclose = () => {
      if (byId("key").validity.valid) sessionStorage.setItem(KEY, byId("key").value);
      asking = null;
      resolve();
    };
  });
  return asking;
}

async function call(path, options = {}) {
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const headers = { ...options.headers, ...(key && { Authorization: `Bearer ${key}` }) };
    const reply = await fetch(path, { ...options, headers }).catch(() => {
      throw new Refusal(0, "The server does not answer. Jobs that it has taken go on when it is back.");
    });
    if (reply.ok) return reply;
    if (reply.status !== 401) {
      const body = await reply.json().catch(() => null);
      throw new Refusal(reply.status, body?.error?.message ?? `The server answered ${reply.status}.`);
    }
    if (key === sessionStorage.getItem(KEY)) await askForKey(key !== null);
  }
}

/** A seed can have more digits than a JavaScript number keeps. */
const exactSeeds = (name, value, context) => (name === "seed" && value !== null ? (context?.source ?? value) : value);

const json = async (path, options) => JSON.parse(await (await call(path, options)).text(), exactSeeds);

const jobsOf = (kind) => (kind === "video" ? "v1/videos" : "v1/images/jobs");

export const getModel = async () => (await json("v1/models")).data[0];

export const isReady = async () => (await fetch("ready")).ok;

export const createJob = (kind, body, key) =>
  json(jobsOf(kind), { method: "POST", body, headers: { "Idempotency-Key": key } });

export const listJobs = (kind, limit, after) =>
  json(`${jobsOf(kind)}?${new URLSearchParams({ limit, ...(after && { after }) })}`);

export const deleteJob = (job) => call(`${jobsOf(job.object)}/${job.id}`, { method: "DELETE" });

export const getContent = async (job, variant = job.object, index = 0) =>
  (await call(`${jobsOf(job.object)}/${job.id}/content?${new URLSearchParams({ variant, index })}`)).blob();

export async function download(job, index = 0) {
  const href = URL.createObjectURL(await getContent(job, job.object, index));
  const name = job.id + (job.settings.num_outputs > 1 ? `-${index}` : "");
  element("a", { href, download: `${name}.${job.object === "video" ? "mp4" : "png"}` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
