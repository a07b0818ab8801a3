// Calls the service, with this tab's API key, or for /admin/v1 its admin credential.

import { thisTab } from "./storage.js";

export const root = new URL(".", location.href).href.replace(/\/\/[^/]*@/, "//");

let key = thisTab.get("key") ?? "";
let adminKey = thisTab.get("admin-key") ?? "";

export const hasKey = () => key !== "";
export const hasAdminKey = () => adminKey !== "";

export function setKey(value) {
  key = value;
  thisTab.set("key", value);
}

export function setAdminKey(value) {
  adminKey = value;
  thisTab.set("admin-key", value);
}

const UNREACHABLE = 0;
const PASSING = [UNREACHABLE, 429, 500, 502, 503, 504];
const RESUME_MS = 15000;

export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

async function send(path, { body, method = body ? "POST" : "GET", signal = AbortSignal.timeout(20000), bearer = key, lastId } = {}) {
  const headers = { "content-type": "application/json", "x-requested-with": "explorer" };
  if (bearer) headers.authorization = `Bearer ${bearer}`;
  if (body?.stream) headers["x-aviary-resumable"] = "1";
  if (lastId) headers["last-event-id"] = lastId;
  let response;
  try {
    response = await fetch(root + path, { method, headers, body: JSON.stringify(body), signal });
  } catch {
    throw new ApiError("The service does not answer. Is it still running?", UNREACHABLE);
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(reply?.error?.message ?? `The service answered ${response.status}.`, response.status, reply?.error?.code);
}

// Its `models` include the aliases, which have `shares`.
export async function fetchService(bearer) {
  const service = await (await send("explorer/api/models", { bearer })).json();
  const owner = root + service.owner; // One host may have several services, under prefixes.
  return { models: [...service.models, ...service.aliases], owner, isLimited: service.is_limited, hasAdminRoutes: service.has_admin_routes };
}

export const fetchLeaderboard = async () => (await (await send("explorer/api/leaderboard")).json()).models;
export const fetchUsage = async () => (await send("v1/usage")).json();
export const callAdmin = async (path, options) => (await send(`admin/v1/${path}`, { bearer: adminKey, ...options })).json();
export const castVote = (ballot) => send("explorer/api/votes", { body: ballot });
export const withdrawVote = (id) => send(`explorer/api/votes/${id}`, { method: "DELETE" });

// Yields a stream's chunks, and throws unless it ends with its whole answer. One that breaks goes on where it was.
export async function* streamChunks({ path, body }, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  let lastId = "";
  let failure;
  while (true) {
    try {
      const response = await send(`v1/${path}`, { body: { ...body, ...streaming }, signal, lastId });
      for await (const { id, chunk } of readEvents(response)) {
        [lastId, failure] = [id, undefined];
        yield chunk;
      }
      return;
    } catch (error) {
      if (!lastId || signal?.aborted || !PASSING.includes(error.status)) throw error;
      failure ??= { error, deadline: Date.now() + RESUME_MS };
      if (Date.now() > failure.deadline) throw failure.error;
    }
    await new Promise((resolve) => setTimeout(resolve, 250));
  }
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [rest, id] = ["", ""];
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection broke before the answer was finished.", UNREACHABLE);
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("id:")) id = line.slice(3).trim();
      if (!line.startsWith("data:")) continue;
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield { id, chunk };
    }
  }
}
