import { call, get } from "../api/http";
import type { Snapshot, Workspace } from "../api/types";
import { route } from "../text/query";
import { type History, snapshotMoment, treeName } from "./history";
import { forkMoment } from "./merge";

export function workspaceHistory(name: string): History {
  const base = route`/workspaces/${name}`;
  const tree = (point: string): string => treeName(name, point);
  const history: History = {
    name,
    base,
    writable: true,
    outdatedBy: (event) => ["snapshot", "restore", "merge"].includes(event.type ?? ""),
    async moments(signal) {
      const [snapshots, all] = await Promise.all([
        get<Snapshot[]>(`${base}/snapshots`, {}, signal),
        get<Workspace[]>("/workspaces", {}, signal),
      ]);
      const forks = all.filter(({ origin }) => origin?.split("@")[0] === name);
      return [
        ...snapshots.map(snapshotMoment),
        ...forks.map((fork) => forkMoment(history, fork, route`/workspaces/${fork.name}`)),
      ];
    },
    diff: (from, to, options, signal) =>
      get(route`/workspaces/${tree(from)}/diff`, { to: tree(to), ...options }, signal),
    locate: (what, at, path) => [route`/workspaces/${tree(at)}/${what}`, { path }],
    async restore(snapshot, paths) {
      const request = paths.length
        ? call<{ kept?: string }>("POST", `${base}/restore-paths`, { snapshot, paths })
        : call<{ kept?: string }>("POST", `${base}/restore`, { snapshot });
      return (await request).kept;
    },
  };
  return history;
}
