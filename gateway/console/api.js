// Calls to the gateway. Paths are relative, so that the console also works under a proxy's prefix.

import { stored } from "./dom.js";

const HEALTH_PATIENCE = 10_000;
const keptKey = stored("sessionStorage", "key");
let key = keptKey.get();

export const hasKey = () => Boolean(key);

export function setKey(text) {
  key = text;
  keptKey.set(text);
}

function call(path, options) {
  const headers = { "Content-Type": "application/json" };
  // A header is bytes, and the server compares the key's UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}`;
  return fetch(path, { ...options, headers, cache: "no-store" });
}

async function refusal(response) {
  const body = await response.json().catch(() => null);
  return failure(body?.error ?? { message: `the server answered with status ${response.status}` });
}

const failure = ({ message, code }) => Object.assign(new Error(message), { code });

async function post(path, fields, signal) {
  const response = await call(path, { method: "POST", body: JSON.stringify(fields), signal }).catch(() => {
    throw new Error("the server cannot be reached");
  });
  if (!response.ok) throw await refusal(response);
  return response;
}

/** `action` is "load" or "unload". */
export const manage = (action, model) => post(`models/${action}`, { model });

export async function markdown(text) {
  return (await post("console/markdown", { text }, AbortSignal.timeout(HEALTH_PATIENCE))).json();
}

/** The report, which has no `workers` for a caller without the key. */
export async function health() {
  const response = await call("health", { signal: AbortSignal.timeout(HEALTH_PATIENCE) });
  const report = await response.clone().json().catch(() => null);
  if (typeof report?.status !== "string") throw await refusal(response);
  return report;
}

export async function models() {
  const response = await call("v1/models", { signal: AbortSignal.timeout(HEALTH_PATIENCE) });
  if (!response.ok) throw await refusal(response);
  return (await response.json()).data;
}

/** Yields the chunks of a chat completion, and throws unless the stream ends as it should. */
export async function* chat(request, signal) {
  const fields = { ...request, stream: true, stream_options: { include_usage: true } };
  const response = await post("v1/chat/completions", fields, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let pending = ""; ; ) {
    const { value } = await reader.read().catch(() => ({}));
    if (value === undefined) throw new Error("the connection broke before the reply was complete");
    const lines = (pending + value).split("\n");
    pending = lines.pop();
    for (const line of lines) {
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
}
