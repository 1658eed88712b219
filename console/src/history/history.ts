import type { JSX } from "preact";
import type { Change, SandboxEvent, Snapshot } from "../api/types";
import type { Query } from "../text/query";
import type { IconName } from "../ui/icon";
import { type Load, useLoad } from "../ui/load";

// A point is a snapshot's name, or one of the API's checkpoint:NAME, before-job:ID and after-job:ID.
// The console adds these two. No name has a colon.
export const NOW = ":now";
export const FORK = "fork:";

/** Something on a timeline. */
export interface Moment {
  icon: IconName;
  title: string;
  kind: string;
  time: string;
  /** Its points, as the old side of a diff and as the new one. They differ for a job. */
  from?: string;
  to?: string;
  /** What it offers besides its files and a restore. */
  actions?: JSX.Element;
}

/** The past of a sandbox or a workspace. The views of this directory work on either. */
export interface History {
  name: string;
  /** Its path, in the API and in the console. */
  base: string;
  writable: boolean;
  /** Further buttons beside the timeline's Snapshot button. */
  actions?: JSX.Element | false;
  /** Its moments are loaded again when this changes. */
  version?: string;
  outdatedBy: (event: Partial<SandboxEvent>) => boolean;
  moments: (signal: AbortSignal) => Promise<Moment[]>;
  diff: (from: string, to: string, options: Query, signal: AbortSignal) => Promise<Change[]>;
  /** The API's path and query for a directory's entries, or a file's bytes. */
  locate: (what: "files" | "content", at: string, path: string) => [string, Query];
  /** No paths means all. It returns the snapshot that keeps what it replaced, if anything differed. */
  restore: (at: string, paths: string[]) => Promise<string | undefined>;
}

const SNAPSHOT_KINDS: Record<string, string> = {
  user: "Snapshot",
  created: "Its first files",
  replaced: "Replaced files",
  scheduled: "Scheduled snapshot",
  pause: "Taken at the pause",
  takeover: "Taken for a new writer",
};

export function snapshotMoment({ name, kind, created }: Snapshot): Moment {
  return { icon: "camera", title: name, kind: SNAPSHOT_KINDS[kind] ?? "Snapshot", time: created, from: name, to: name };
}

/** The newest first. */
export function useMoments(history: History): Load<Moment[]> {
  const load = async (signal: AbortSignal): Promise<Moment[]> =>
    (await history.moments(signal)).sort((a, b) => Date.parse(b.time) - Date.parse(a.time));
  return useLoad(history.base, load, { everyMs: 30_000, on: history.outdatedBy, version: history.version });
}

/** Names a point of a sandbox or a workspace as the API does. */
export function treeName(name: string, point: string): string {
  if (point.startsWith(FORK)) return point.slice(FORK.length);
  return point === NOW ? name : `${name}@${point}`;
}

export function describePoint(point: string): string {
  if (point === NOW) return "now";
  return point.replace(/^([a-z-]+):/, (_, kind) => `${kind.replace("-", " ")} `);
}
