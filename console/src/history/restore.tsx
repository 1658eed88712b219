import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { visible } from "../text/format";
import { Dialog } from "../ui/dialog";
import { tell } from "../ui/toast";
import { describePoint, type History } from "./history";

interface RestoreProps {
  history: History;
  at: string;
  /** Without any it restores everything. A renamed file has two. */
  paths?: string[];
}

export function RestoreDialog({ history, at, paths = [] }: RestoreProps): JSX.Element {
  async function restore(): Promise<void> {
    const kept = await history.restore(at, paths);
    announceChange();
    tell(kept ? `Restored. What it replaced is in the snapshot ${kept}.` : "Nothing differed, so nothing has changed.");
  }
  return (
    <Dialog title={`Restore ${paths.length ? "part" : "all"} of ${history.name}?`} submit="Restore" action={restore}>
      {paths.map((path) => (
        <code key={path}>{visible(path)}</code>
      ))}
      <p>
        {["Every file goes", "This goes", "Both go"][paths.length]} back to <strong>{describePoint(at)}</strong>. That
        undoes every later change, whoever made it, and removes what did not exist then.
      </p>
      <p>Nothing is lost: a new snapshot keeps the files as they are now.</p>
    </Dialog>
  );
}
