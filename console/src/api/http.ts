import { Store } from "../store";
import { type Query, withQuery } from "../text/query";
import type { Problem } from "./types";

const PROOF_HEADER = "X-Snapd-Proof";

/**
 * The half of a session that the page holds; the other is its cookie. Browsers send a cookie to every
 * port of a host, but keep this storage to one origin. Tabs share it, as they share the cookie.
 */
export const proof = {
  get: (): string => localStorage.getItem("proof") ?? "",
  set: (value: string): void => localStorage.setItem("proof", value),
};

/** Is set whenever the daemon says that the session has ended. */
export const refused = new Store<void>(undefined);

export class ApiError extends Error {
  constructor(readonly problem: Problem) {
    super(problem.message);
  }
}

export function hasCode(error: unknown, code: string): boolean {
  return error instanceof ApiError && error.problem.code === code;
}

function unreachable(): ApiError {
  return new ApiError({ code: "unavailable", message: "The daemon does not answer. Is snapd still running?" });
}

function refusal(status: number, body: string, sentProof: string): ApiError {
  if (status === 401 && sentProof && sentProof === proof.get()) refused.set();
  try {
    return new ApiError(JSON.parse(body));
  } catch {
    return new ApiError({ code: "failed", message: `Something between here and the daemon replied ${status}.` });
  }
}

async function send(method: string, url: string, body?: object, signal?: AbortSignal): Promise<Response> {
  // A sign-in that fails must not end the session that the browser has.
  const sentProof = method === "POST" && url === "/session" ? "" : proof.get();
  const headers = {
    ...(sentProof && { [PROOF_HEADER]: sentProof }),
    ...(body && { "Content-Type": "application/json" }),
  };
  const reply = await fetch(`/v1${url}`, {
    method,
    headers,
    body: JSON.stringify(body),
    signal,
    cache: "no-store",
  }).catch((error) => Promise.reject(signal?.aborted ? error : unreachable()));
  if (!reply.ok) throw refusal(reply.status, await reply.text(), sentProof);
  return reply;
}

export async function get<T>(path: string, query: Query = {}, signal?: AbortSignal): Promise<T> {
  return (await send("GET", withQuery(path, query), undefined, signal)).json();
}

export async function getBytes(url: string, signal: AbortSignal): Promise<ArrayBuffer> {
  return (await send("GET", url, undefined, signal)).arrayBuffer();
}

/** A reply with no content is an empty object. */
export async function call<T = object>(method: "POST" | "PUT" | "DELETE", url: string, body?: object): Promise<T> {
  return JSON.parse((await (await send(method, url, body)).text()) || "{}");
}

/** Reads a stream of JSON lines, and throws the error that may end it. */
export async function* lines<T>(path: string, query: Query, signal: AbortSignal): AsyncGenerator<T> {
  const reply = await send("GET", withQuery(path, query), undefined, signal);
  const reader = reply.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece = await reader?.read(); piece && !piece.done; piece = await reader?.read()) {
    const whole = (rest + piece.value).split("\n");
    rest = whole.pop() ?? "";
    for (const line of whole) {
      const item = JSON.parse(line);
      if (item.error) throw new ApiError(item.error);
      yield item;
    }
  }
}

/** Returns a URL that works once without the proof, which neither a WebSocket nor a download can send. */
export async function ticket(url: string): Promise<string> {
  return (await call<{ url: string }>("POST", "/session/tickets", { url: `/v1${url}` })).url;
}

/** Has the browser save a reply, which thus never has to fit into memory. */
export async function download(url: string): Promise<void> {
  Object.assign(document.createElement("a"), { href: await ticket(url), download: "" }).click();
}

/**
 * Uses XMLHttpRequest, since fetch does not tell how much it has sent. The signal ends it only while
 * some is unsent, for only then is the daemon sure to take none of it.
 */
export function upload<T>(
  url: string,
  file: Blob,
  onProgress: (sent: number) => void,
  signal: AbortSignal,
): Promise<T> {
  return new Promise((resolve, reject) => {
    const [request, sentProof] = [new XMLHttpRequest(), proof.get()];
    request.open("PUT", `/v1${url}`);
    request.setRequestHeader(PROOF_HEADER, sentProof);
    request.setRequestHeader("Content-Type", "application/octet-stream");
    request.upload.onprogress = (event) => onProgress(event.loaded);
    request.onload = () =>
      request.status === 200
        ? resolve(JSON.parse(request.responseText))
        : reject(refusal(request.status, request.responseText, sentProof));
    request.onerror = () => reject(unreachable());
    request.onabort = () => reject(signal.reason);
    signal.onabort = () => request.abort();
    request.upload.onload = () => {
      signal.onabort = null;
    };
    request.send(file);
  });
}
