import { Store } from "../store";
import { wait } from "../wait";
import { lines } from "./http";
import type { SandboxEvent } from "./types";

const RETRY_MS = 2000;

/** The namespace's latest event. The type `changed` is the console's own, for what it has just done itself. */
export const events = new Store<Partial<SandboxEvent>>({});

/** Views load only after `connecting`, so that no change falls between their reply and the stream's start. */
export const connection = new Store<"connecting" | "live" | "broken">("connecting");

export function announceChange(sandbox?: string): void {
  events.set({ type: "changed", sandbox });
}

/** Follows the events until the signal ends. A hidden tab lets go, since a browser has only six connections to a host. */
export async function followEvents(signal: AbortSignal): Promise<void> {
  for (let cursor = "now"; !signal.aborted; ) {
    await wait(connection.value === "broken" ? RETRY_MS : 0, signal);
    const hidden = new AbortController();
    document.addEventListener("visibilitychange", () => document.hidden && hidden.abort(), { signal: hidden.signal });
    const either = AbortSignal.any([signal, hidden.signal]);
    try {
      for await (const event of lines<SandboxEvent>("/events", { cursor, follow: true }, either)) {
        cursor = event.cursor;
        if (connection.value === "broken") events.set({ type: "missed" }); // so that what failed meanwhile loads again
        if (connection.value !== "live") connection.set("live");
        if (event.type !== "position") events.set(event);
      }
    } catch {
      // Every end of the stream is treated alike.
    }
    if (!either.aborted) connection.set("broken");
    hidden.abort();
  }
}
