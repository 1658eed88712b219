import { events } from "../api/events";
import { get, hasCode } from "../api/http";
import type { Sandbox, SandboxEvent } from "../api/types";
import { route } from "../text/query";
import { type Load, useLoad } from "../ui/load";

// The list of all sandboxes is fetched once. After that, only those that an event names are.

/** With more to fetch than this, the whole list is quicker. */
const MOST_SINGLE_FETCHES = 40;

const known = new Map<string, Sandbox>();
/** The last event of each sandbox that has changed since. Only `refresh` edits `known`, so no late reply undoes one. */
let outdated: Map<string, Partial<SandboxEvent>> | "all" = "all";

export function changesRecord(event: Partial<SandboxEvent>): boolean {
  return ["state", "update", "rollback", "changed"].includes(event.type ?? "");
}

events.subscribe((event) => {
  if (event.type === "missed") outdated = "all";
  if (outdated === "all" || !event.sandbox || !changesRecord(event)) return;
  outdated.set(event.sandbox, event);
  if (outdated.size > MOST_SINGLE_FETCHES) outdated = "all";
});

async function update(name: string, event: Partial<SandboxEvent>, signal: AbortSignal): Promise<void> {
  const isGone = event.state === "removed" && [undefined, event.sandbox_id].includes(known.get(name)?.id);
  try {
    if (isGone) known.delete(name);
    else known.set(name, await get(route`/sandboxes/${name}`, {}, signal));
  } catch (error) {
    if (!hasCode(error, "not_found")) throw error;
    known.delete(name);
  }
}

async function refresh(signal: AbortSignal): Promise<Sandbox[]> {
  const changed = outdated;
  outdated = new Map();
  try {
    if (changed === "all") {
      const all = await get<Sandbox[]>("/sandboxes", {}, signal);
      known.clear();
      for (const box of all) known.set(box.name, box);
    } else {
      await Promise.all(Array.from(changed, ([name, event]) => update(name, event, signal)));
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
