import { Fragment, type JSX } from "preact";
import { download, get } from "../api/http";
import type { Entry } from "../api/types";
import { bytes, count, visible } from "../text/format";
import { exactName, isUTF8, withQuery } from "../text/query";
import { openDialog } from "../ui/dialog";
import { Button, Choice } from "../ui/form";
import { Icon } from "../ui/icon";
import { Loaded, useLoad } from "../ui/load";
import { Pager, usePage } from "../ui/pager";
import { Card, Empty, Table, Time } from "../ui/parts";
import { hereWith, Link, navigate, usePlace } from "../ui/router";
import { describePoint, FORK, type History, NOW, useMoments } from "./history";
import { Preview } from "./preview";
import { RestoreDialog } from "./restore";

const PAGE_SIZE = 200;

export interface PathAtPoint {
  history: History;
  at: string;
  path: string;
}

function linkTo(kind: "dir" | "file", path: string): string {
  return hereWith({ dir: "", file: "", page: "", [kind]: path });
}

/** The URL has the point as `at`, and a path as `dir` or `file`. */
export function Files({ history }: { history: History }): JSX.Element {
  const { query } = usePlace();
  const [at, file] = [query.get("at") ?? NOW, query.get("file")];
  // A restore would read a path with a leading slash as the guest does, and so take another than is shown.
  const path = (file ?? query.get("dir") ?? "").replace(/^\/+/, "");
  const here = { history, at, path };
  const actions = (
    <>
      {file && (
        <Button icon="download" onClick={() => download(withQuery(...history.locate("content", at, file)))}>
          Download
        </Button>
      )}
      {at !== NOW && history.writable && isUTF8(path) && (
        <Button onClick={() => openDialog(<RestoreDialog history={history} at={at} paths={path ? [path] : []} />)}>
          {path ? "Restore" : "Restore all"}
        </Button>
      )}
    </>
  );
  return (
    <>
      <PointChoice history={history} at={at} />
      <Card title={<Breadcrumbs {...here} />} actions={actions}>
        {file ? <Preview {...here} /> : <Directory {...here} />}
      </Card>
    </>
  );
}

function PointChoice({ history, at }: { history: History; at: string }): JSX.Element {
  const options = new Map([[NOW, "Now"]]);
  for (const { to, title, kind } of useMoments(history).value ?? []) {
    if (to && !to.startsWith(FORK)) options.set(to, `${visible(title).slice(0, 60)} (${kind.toLowerCase()})`);
  }
  if (!options.has(at)) options.set(at, describePoint(at));
  const choose = (at: string): void => navigate(hereWith({ at: at !== NOW && at, page: "" }));
  return (
    <div class="inline">
      <Choice label="As of" value={at} options={[...options]} onChange={choose} />
    </div>
  );
}

function Breadcrumbs({ history, path }: PathAtPoint): JSX.Element {
  const names = path.split("/").filter(Boolean);
  return (
    <>
      {[history.name, ...names].map((name, depth) => (
        <Fragment key={depth}>
          {depth > 0 && <span class="muted"> / </span>}
          {depth < names.length ? (
            <Link to={linkTo("dir", names.slice(0, depth).join("/"))}>{visible(name)}</Link>
          ) : (
            visible(name)
          )}
        </Fragment>
      ))}
    </>
  );
}

function Directory({ history, at, path }: PathAtPoint): JSX.Element {
  const page = usePage();
  const [url, query] = history.locate("files", at, path);
  const range = { ...query, skip: (page - 1) * PAGE_SIZE, limit: PAGE_SIZE + 1 };
  const entries = useLoad(withQuery(url, range), (signal) => get<Entry[]>(url, range, signal), {
    everyMs: at === NOW ? 10_000 : undefined,
    on: (event) => at === NOW && history.outdatedBy(event),
  });
  return (
    <Loaded from={entries}>
      {(entries) => (
        <>
          {entries.length === 0 ? (
            <Empty icon="folder" title="This directory is empty" />
          ) : (
            <Table columns={["Name", "Size", "Mode?", "Modified?"]}>
              {entries.slice(0, PAGE_SIZE).map((entry) => (
                <Row key={entry.name_base64 ?? entry.name} entry={entry} parent={path} />
              ))}
            </Table>
          )}
          <Pager page={page} more={entries.length > PAGE_SIZE} text={`Page ${page}`} />
        </>
      )}
    </Loaded>
  );
}

function Row({ entry, parent }: { entry: Entry; parent: string }): JSX.Element {
  const { type, size } = entry;
  const name = exactName(entry.name, entry.name_base64);
  return (
    <tr>
      <td>
        <span class="entry">
          <Icon name={type === "directory" ? "folder" : type === "symlink" ? "link" : "file"} />
          {type === "directory" || type === "file" ? (
            <Link to={linkTo(type === "file" ? "file" : "dir", parent ? `${parent}/${name}` : name)}>
              {visible(name)}
            </Link>
          ) : (
            <span>{visible(entry.target ? `${name} → ${entry.target}` : name)}</span>
          )}
        </span>
      </td>
      <td class="muted">
        {type === "directory" ? count(size, "entry", "entries") : type === "file" ? bytes(size) : type}
      </td>
      <td class="wide muted">{entry.mode.toString(8).padStart(3, "0")}</td>
      <td class="wide muted">
        <Time at={entry.modified} />
      </td>
    </tr>
  );
}
