// Calls the service, with this tab's key.

import { thisTab } from "./storage.js";

export const root = new URL(".", location.href).href.replace(/\/\/[^/]*@/, "//");

let key = thisTab.get("key") ?? "";

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  thisTab.set("key", value);
}

export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function send(path, body, signal, bearer = key) {
  const headers = { "content-type": "application/json", "x-requested-with": "explorer" };
  if (bearer) headers.authorization = `Bearer ${bearer}`;
  let response;
  try {
    response = await fetch(root + path, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
  } catch {
    throw new ApiError("The service does not answer. Is it still running?");
  }
  if (response.ok) return response;
  const reply = await response.json().catch(() => null);
  throw new ApiError(reply?.error?.message ?? `The service answered ${response.status}.`, response.status);
}

async function read(path, bearer) {
  const response = await send(path, undefined, AbortSignal.timeout(20000), bearer);
  return (await response.json()).models;
}

export const fetchModels = () => read("explorer/api/models");
export const checkKey = (value) => read("explorer/api/models", value);
export const fetchLeaderboard = () => read("explorer/api/leaderboard");
export const castVote = (ballot) => send("explorer/api/votes", ballot);

// Yields a stream's chunks, and throws unless it ends with its whole answer.
export async function* streamChunks({ path, body }, signal) {
  const streaming = { stream: true, stream_options: { include_usage: true, continuous_usage_stats: true } };
  const response = await send(`v1/${path}`, { ...body, ...streaming }, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection broke before the answer was finished.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      if (line.slice(5).trim() === "[DONE]") return;
      const chunk = JSON.parse(line.slice(5));
      if (chunk.error) throw new ApiError(chunk.error.message);
      yield chunk;
    }
  }
}
