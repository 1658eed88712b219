import type { JSX } from "preact";
import type { StoreUsage } from "../api/types";
import { bytes } from "../text/format";
import { route } from "../text/query";
import { Loaded, useGet } from "../ui/load";
import { usePaged } from "../ui/pager";
import { Bar, Card, Empty, Note, PageHeader, Table } from "../ui/parts";
import { Link } from "../ui/router";

/** The categories that have a colour of their own. */
const COLORED = ["workspaces", "sandboxes", "checkpoints", "images", "templates", "shared", "garbage"];

const MEANINGS: Record<string, string> = {
  shared: "needed by more than one owner",
  garbage: "needed by nothing",
  readers: "held for open readers",
  committing: "being written",
  old_versions: "kept by the bucket's versioning",
  foreign: "not written by snapd or wsfs",
};

const PAGES: Record<string, string> = { workspace: "/workspaces", sandbox: "/sandboxes" };

function colorOf(category: string): string {
  return COLORED.includes(category) ? `series-${COLORED.indexOf(category)}` : "series-other";
}

export function Storage(): JSX.Element {
  const usage = useGet<StoreUsage>("/usage");
  const total = usage.value?.total_bytes;
  return (
    <>
      <PageHeader title="Storage" about={total === undefined ? undefined : `${bytes(total)} in the bucket`} />
      <Loaded from={usage}>
        {(usage) => (
          <>
            {usage.notes?.map((note) => (
              <Note key={note} tone="warn">
                {note}
              </Note>
            ))}
            <Categories usage={usage} />
            <Owners owners={usage.owners} />
          </>
        )}
      </Loaded>
    </>
  );
}

function Categories({ usage }: { usage: StoreUsage }): JSX.Element {
  const used = usage.categories.filter((category) => category.bytes > 0).sort((a, b) => b.bytes - a.bytes);
  const collectable = usage.collectable_bytes > 0 && (
    <span class="muted">gc will free {bytes(usage.collectable_bytes)}</span>
  );
  return (
    <Card title="What uses the bucket" actions={collectable}>
      <div class="chart padded">
        <Bar parts={used.map((category) => [category.bytes, colorOf(category.name)])} of={usage.total_bytes} />
        <ul class="legend">
          {used.map(({ name, bytes: size }) => (
            <li key={name}>
              <span class="swatch" style={{ background: `var(--${colorOf(name)})` }} />
              <span>
                {name.replace("_", " ")} <small>{MEANINGS[name]}</small>
              </span>
              <strong>{bytes(size)}</strong>
            </li>
          ))}
        </ul>
      </div>
    </Card>
  );
}

function Owners({ owners }: { owners: StoreUsage["owners"] }): JSX.Element {
  const [rows, pager] = usePaged(owners, 50);
  return (
    <Card title="Owners" actions={<span class="muted">Removing one frees only what is its own.</span>}>
      {rows.length === 0 ? (
        <Empty icon="folder" title="Nothing is stored yet" command="snapd create box" />
      ) : (
        <Table columns={["Name", "Its own", "Shared", "Size?"]}>
          {rows.map(({ kind, name, exclusive_bytes, shared_bytes }) => (
            <tr key={`${kind} ${name}`}>
              <td>
                {PAGES[kind] ? (
                  <Link class="name" to={PAGES[kind] + route`/${name}`}>
                    {name}
                  </Link>
                ) : (
                  name
                )}
                <small>{kind}</small>
              </td>
              <td>{bytes(exclusive_bytes)}</td>
              <td>{bytes(shared_bytes)}</td>
              <td class="wide third">
                <Bar
                  parts={[
                    [exclusive_bytes, colorOf(kind === "sandbox" ? "sandboxes" : `${kind}s`)],
                    [shared_bytes, colorOf("shared")],
                  ]}
                  of={owners[0]?.bytes ?? 0}
                />
              </td>
            </tr>
          ))}
        </Table>
      )}
      {pager}
    </Card>
  );
}
