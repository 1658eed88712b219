import type { ComponentChildren, JSX } from "preact";
import { useState } from "preact/hooks";
import type { Change } from "../api/types";
import { count, shortened, visible } from "../text/format";
import { parsePatch } from "../text/patch";
import { exactName, isUTF8 } from "../text/query";
import { openDialog } from "../ui/dialog";
import { Button } from "../ui/form";
import { Loaded, useLoad } from "../ui/load";
import { Badge, Card, Empty, Note, type Tone } from "../ui/parts";
import { describePoint, FORK, type History, NOW } from "./history";
import { RestoreDialog } from "./restore";

const MOST_FILES = 500;
const LINES_AT_A_TIME = 2000;
/** The first few files are open at once, unless they have changed much. */
const [OPEN_FILES, OPEN_LINES] = [8, 300];

const TONES: Record<Change["kind"], Tone> = { added: "good", removed: "bad", modified: "warn", renamed: "info" };

const OMITTED: Record<string, string> = {
  binary: "A binary file.",
  large: "It is too large to compare line by line.",
  special: "A pipe, socket or device.",
  empty_directory: "An empty directory.",
  attributes: "Its owner, permissions or extended attributes have changed.",
  git: "A git repository's own files.",
  blocked: "It takes the place of something that is not a text file.",
};

interface Range {
  history: History;
  from: string;
  to: string;
}

function identify({ kind, path, path_base64 }: Change): string {
  return `${kind} ${exactName(path, path_base64)}`;
}

export function Diff({
  title,
  children,
  ...range
}: Range & { title: string; children?: ComponentChildren }): JSX.Element {
  const { history, from, to } = range;
  const [path, setPath] = useState("");
  const options = { stat: true, limit: MOST_FILES + 1, path };
  const changes = useLoad(
    `${history.base} ${from} ${to} ${path}`,
    (signal) => history.diff(from, to, options, signal),
    [from, to].includes(NOW) ? { on: history.outdatedBy, everyMs: 30_000 } : {},
  );
  const all = changes.value ?? [];
  const tooMany = all.length > MOST_FILES;
  const sum = (name: "additions" | "deletions"): number => all.reduce((n, change) => n + (change[name] ?? 0), 0);
  const actions = (
    <>
      {all.length > 0 && !tooMany && (
        <>
          <span class="muted">{count(all.length, "file")}</span>
          <Counts additions={sum("additions")} deletions={sum("deletions")} />
        </>
      )}
      {children}
    </>
  );
  return (
    <Card title={title} actions={actions}>
      {(tooMany || path) && (
        <div class="toolbar">
          <input
            type="search"
            aria-label="Only this path"
            placeholder="Only this path, such as src"
            onChange={(event) => setPath(event.currentTarget.value.trim())}
          />
        </div>
      )}
      {tooMany && <Note>Only the first {MOST_FILES} files are listed. Name a directory to see others.</Note>}
      <Loaded from={changes}>
        {(changes) =>
          changes.length === 0 ? (
            <Empty icon="file" title="No file differs" />
          ) : (
            changes
              .slice(0, MOST_FILES)
              .map((change, i) => <File key={identify(change)} {...range} change={change} early={i < OPEN_FILES} />)
          )
        }
      </Loaded>
    </Card>
  );
}

function Counts({ additions = 0, deletions = 0 }: Partial<Change>): JSX.Element {
  return (
    <span class="counts">
      {additions > 0 && <span class="good">+{additions}</span>}
      {deletions > 0 && <span class="bad">−{deletions}</span>}
    </span>
  );
}

function File({ change, early, ...range }: Range & { change: Change; early: boolean }): JSX.Element {
  const [open, setOpen] = useState(early && (change.additions ?? 0) + (change.deletions ?? 0) <= OPEN_LINES);
  const [path, oldPath] = [
    exactName(change.path, change.path_base64),
    exactName(change.from ?? "", change.from_base64),
  ];
  const { history, from, to } = range;
  const paths = [oldPath, path].filter(Boolean);
  const restorable = history.writable && from !== NOW && !to.startsWith(FORK) && paths.every(isUTF8);
  return (
    <div class="change">
      <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
        <summary>
          <Badge tone={TONES[change.kind]}>{change.kind}</Badge>
          <code>{visible(oldPath ? `${oldPath} → ${path}` : path)}</code>
          <Counts {...change} />
        </summary>
        {open && <Patch {...range} change={change} paths={paths} />}
      </details>
      {restorable && (
        <Button
          class="quiet"
          label={`Restore ${visible(oldPath || path)} to ${describePoint(from)}`}
          onClick={() => openDialog(<RestoreDialog history={history} at={from} paths={paths} />)}
        >
          Restore
        </Button>
      )}
    </div>
  );
}

function Patch({ history, from, to, change, paths }: Range & { change: Change; paths: string[] }): JSX.Element {
  const [shown, setShown] = useState(LINES_AT_A_TIME);
  async function load(signal: AbortSignal): Promise<string> {
    if (change.omitted && !change.additions && !change.deletions) return "";
    // The path may be a directory on one side, and then has more changes than this one.
    const found = await history.diff(from, to, { patch: true, path: paths, limit: MOST_FILES }, signal);
    return found.find((other) => identify(other) === identify(change))?.patch ?? "";
  }
  const patch = useLoad(paths.join("\n"), async (signal) => parsePatch(await load(signal)), { version: change });
  return (
    <Loaded from={patch}>
      {(lines) => (
        <>
          {lines.length > 0 && (
            <table class="patch">
              <tbody>
                {lines.slice(0, shown).map((line, i) => (
                  <tr key={i} class={line.kind}>
                    <td>{line.before}</td>
                    <td>{line.after}</td>
                    <td>{visible(shortened(line.text))}</td>
                  </tr>
                ))}
              </tbody>
            </table>
          )}
          {lines.length > shown && (
            <div class="pager">
              <Button onClick={() => setShown(shown + LINES_AT_A_TIME)}>
                Show more of its {count(lines.length, "line")}
              </Button>
            </div>
          )}
          {(change.omitted || lines.length === 0) && (
            <p class="padded muted">{OMITTED[change.omitted ?? ""] ?? "No line differs."}</p>
          )}
        </>
      )}
    </Loaded>
  );
}
