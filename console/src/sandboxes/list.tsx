import type { JSX } from "preact";
import { useMemo } from "preact/hooks";
import { get } from "../api/http";
import type { Sandbox, Stats } from "../api/types";
import { formatPairs } from "../text/fields";
import { bytes, count } from "../text/format";
import { route } from "../text/query";
import { openDialog } from "../ui/dialog";
import { FilterInput, setFilter } from "../ui/filter";
import { Button } from "../ui/form";
import { Loaded, useLoad } from "../ui/load";
import { usePaged } from "../ui/pager";
import { Bar, Card, Empty, Labels, PageHeader, Table, Time } from "../ui/parts";
import { Link, usePlace } from "../ui/router";
import { Actions } from "./actions";
import { STATES, StateBadge } from "./badges";
import { CreateDialog } from "./create";
import { useSandboxes } from "./live";

const PAGE_SIZE = 25;
/** How long a guest that does not answer may hold up the measurements of the others. */
const MEASURE_MS = 15_000;

export function SandboxList(): JSX.Element {
  const sandboxes = useSandboxes();
  const all = sandboxes.value;
  const running = all?.filter((box) => box.state === "running").length ?? 0;
  return (
    <>
      <PageHeader title="Sandboxes" about={all && `${count(all.length, "sandbox", "sandboxes")}, ${running} running`}>
        <Button class="primary" icon="plus" onClick={() => openDialog(<CreateDialog />)}>
          New sandbox
        </Button>
      </PageHeader>
      <Loaded from={sandboxes}>
        {(all) => (
          <Card>
            {all.length ? (
              <Filtered all={all} />
            ) : (
              <Empty icon="box" title="No sandboxes yet" command="snapd create box --track-jobs">
                Make the first one with this command. It shows up here as it starts.
              </Empty>
            )}
          </Card>
        )}
      </Loaded>
    </>
  );
}

function searchable(box: Sandbox): string {
  return [box.name, box.host, box.image, box.workspace, ...formatPairs(box.labels)].join(" ").toLowerCase();
}

function Filtered({ all }: { all: Sandbox[] }): JSX.Element {
  const { query } = usePlace();
  const [text, state] = [query.get("q") ?? "", query.get("state") ?? ""];
  const index = useMemo(() => all.map(searchable), [all]);
  const words = text.toLowerCase().split(/\s+/);
  const matching = all.filter(
    (box, i) => (!state || box.state === state) && words.every((word) => index[i]?.includes(word)),
  );
  const [rows, pager] = usePaged(matching, PAGE_SIZE);
  return (
    <>
      <div class="toolbar">
        <FilterInput placeholder="Filter by name, label, image or host" />
        <select aria-label="State" value={state} onChange={(event) => setFilter("state", event.currentTarget.value)}>
          <option value="">All states</option>
          {STATES.map((state) => (
            <option key={state}>{state}</option>
          ))}
        </select>
      </div>
      {rows.length ? (
        <Table columns={["Name", "State", "Labels?", "Host?", "Use?", "Created?", ""]}>
          {rows.map((box) => (
            <Row key={box.name} box={box} />
          ))}
        </Table>
      ) : (
        <Empty icon="box" title="No sandbox matches">
          <Link to="/sandboxes">Show all</Link>
        </Empty>
      )}
      {pager}
    </>
  );
}

function Row({ box }: { box: Sandbox }): JSX.Element {
  return (
    <tr>
      <td>
        <Link class="name" to={route`/sandboxes/${box.name}`}>
          {box.name}
        </Link>
        <small>{box.state === "unreadable" ? box.reason : box.image}</small>
      </td>
      <td>
        <StateBadge state={box.state} />
      </td>
      <td class="wide">
        <Labels labels={box.labels} />
      </td>
      <td class="wide">{box.host}</td>
      <td class="wide">{box.state === "running" && <Use name={box.name} />}</td>
      <td class="wide muted">{box.state !== "unreadable" && <Time at={box.created} />}</td>
      <td class="buttons">
        <Actions box={box} brief />
      </td>
    </tr>
  );
}

/** Rows take turns, since a measurement holds one of the browser's few connections for a quarter of a second. */
function measure(name: string, signal: AbortSignal): Promise<Stats> {
  const next = lastMeasurement.then(() =>
    get<Stats>(route`/sandboxes/${name}/stats`, {}, AbortSignal.any([signal, AbortSignal.timeout(MEASURE_MS)])),
  );
  lastMeasurement = next.catch(() => {});
  return next;
}
let lastMeasurement: Promise<unknown> = Promise.resolve();

function Use({ name }: { name: string }): JSX.Element {
  const { value: stats, error } = useLoad(name, (signal) => measure(name, signal), { everyMs: 5000 });
  if (error || stats?.state !== "running") {
    return (
      <span class="use muted" title={error?.message}>
        {error ? "no answer" : "…"}
      </span>
    );
  }
  return (
    <span class="use">
      <Bar parts={[[stats.cpu_percent, "series-0"]]} of={100 * stats.cpus} />
      <span>{Math.round(stats.cpu_percent)}% CPU</span>
      <Bar parts={[[stats.memory_bytes, "series-1"]]} of={stats.memory_limit_bytes} />
      <span>{bytes(stats.memory_bytes)}</span>
    </span>
  );
}
