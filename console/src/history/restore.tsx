import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { visible } from "../text/format";
import { Dialog } from "../ui/dialog";
import { tell } from "../ui/toast";
import { describePoint, type History } from "./history";

/** Without a path it restores everything. */
export function RestoreDialog({ history, at, path }: { history: History; at: string; path?: string }): JSX.Element {
  async function restore(): Promise<void> {
    const kept = await history.restore(at, path);
    announceChange();
    tell(kept ? `Restored. What it replaced is in the snapshot ${kept}.` : "Nothing differed, so nothing has changed.");
  }
  return (
    <Dialog title={path ? "Restore this path?" : "Restore all files?"} submit="Restore" action={restore}>
      <p>
        {path ? <code>{visible(path)}</code> : "The whole workspace"} goes back to <strong>{describePoint(at)}</strong>.
        That undoes every later change to it, and removes the files that it gained.
      </p>
      <p>Nothing is lost: a new snapshot keeps the files as they are now.</p>
    </Dialog>
  );
}
