import { events } from "../api/events";
import { get, hasCode } from "../api/http";
import type { Sandbox, SandboxEvent } from "../api/types";
import { route } from "../text/query";
import { type Load, useLoad } from "../ui/load";

// The list of all sandboxes is fetched once. After that, only those that an event names are.

/** With more to fetch than this, the whole list is quicker. */
const MOST_SINGLE_FETCHES = 40;

const known = new Map<string, Sandbox>();
let outdated: Set<string> | "all" = "all";

export function changesRecord(event: Partial<SandboxEvent>): boolean {
  return ["state", "update", "rollback", "changed"].includes(event.type ?? "");
}

events.subscribe((event) => {
  if (event.type === "missed") outdated = "all";
  if (outdated === "all" || !event.sandbox || !changesRecord(event)) return;
  outdated.add(event.sandbox);
  if (event.state === "removed" && known.get(event.sandbox)?.id === event.sandbox_id) {
    known.delete(event.sandbox);
    outdated.delete(event.sandbox);
  }
  if (outdated.size > MOST_SINGLE_FETCHES) outdated = "all";
});

async function fetchOne(name: string, signal: AbortSignal): Promise<void> {
  try {
    known.set(name, await get(route`/sandboxes/${name}`, {}, signal));
  } catch (error) {
    if (!hasCode(error, "not_found")) throw error;
    known.delete(name);
  }
}

async function refresh(signal: AbortSignal): Promise<Sandbox[]> {
  const names = outdated;
  outdated = new Set();
  try {
    if (names === "all") {
      const all = await get<Sandbox[]>("/sandboxes", {}, signal);
      known.clear();
      for (const box of all) known.set(box.name, box);
    } else {
      await Promise.all(Array.from(names, (name) => fetchOne(name, signal)));
    }
  } catch (error) {
    outdated = "all";
    throw error;
  }
  const byAge = Array.from(known.values(), (box) => ({ box, created: Date.parse(box.created) }));
  return byAge.sort((a, b) => b.created - a.created).map(({ box }) => box);
}

/** All sandboxes of the namespace, the newest first. */
export function useSandboxes(): Load<Sandbox[]> {
  return useLoad("sandboxes", refresh, { on: changesRecord });
}
