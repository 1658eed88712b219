import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import { visible } from "../text/format";
import { withQuery } from "../text/query";
import { Dialog, openDialog } from "../ui/dialog";
import { Button, Field, type Values } from "../ui/form";
import { Icon } from "../ui/icon";
import { Loaded } from "../ui/load";
import { Card, Empty, Time } from "../ui/parts";
import { hereWith, Link, navigate, usePlace } from "../ui/router";
import { Diff } from "./diff";
import { describePoint, FORK, type History, type Moment, NOW, useMoments } from "./history";
import { RestoreDialog } from "./restore";

const ROWS_AT_A_TIME = 100;

const PRESENT: Moment = { icon: "now", title: "Now", kind: "The files as they are", time: "", from: NOW, to: NOW };

function SnapshotDialog({ history }: { history: History }): JSX.Element {
  async function take(values: Values): Promise<void> {
    await call("POST", `${history.base}/snapshots`, { name: values.text("name") });
    announceChange();
  }
  return (
    <Dialog title="New snapshot" submit="Take it" action={take}>
      <p>A snapshot keeps the workspace's files as they are now, and copies no data.</p>
      <Field label="Name" name="name" required />
    </Dialog>
  );
}

export function Timeline({ history }: { history: History }): JSX.Element {
  const { query } = usePlace();
  const [rows, setRows] = useState(ROWS_AT_A_TIME);
  const actions = (
    <>
      {history.writable && <Button onClick={() => openDialog(<SnapshotDialog history={history} />)}>Snapshot</Button>}
      {history.actions}
    </>
  );
  return (
    <Loaded from={useMoments(history)}>
      {(past) => {
        // By default a sandbox shows all that it has changed, and a workspace what is newer than its last snapshot.
        const points = past.flatMap(({ from }) => from ?? []);
        const from = query.get("from") ?? points.find((point) => point === "created") ?? points[0] ?? NOW;
        const to = query.get("to") ?? NOW;
        const moments = [PRESENT, ...past];
        return (
          <div class="split">
            <Card title="Timeline" actions={actions}>
              <div class="moment heading" aria-hidden="true">
                <span>From</span>
                <span>To</span>
              </div>
              <ol class="timeline">
                {moments.slice(0, rows).map((moment) => (
                  <Row key={moment.to ?? moment.time} history={history} moment={moment} from={from} to={to} />
                ))}
              </ol>
              {moments.length > rows && (
                <div class="pager">
                  <Button onClick={() => setRows(rows + ROWS_AT_A_TIME)}>Show older</Button>
                </div>
              )}
            </Card>
            {from === to ? (
              <Card>
                <Empty
                  icon="camera"
                  title={points.length ? "Pick two different points" : "There is nothing to compare yet"}
                >
                  {points.length
                    ? "Their differences are shown here."
                    : "Take a snapshot, to see later what has changed since."}
                </Empty>
              </Card>
            ) : (
              <Diff
                key={`${from} ${to}`}
                history={history}
                from={from}
                to={to}
                title={`${describePoint(from)} → ${describePoint(to)}`}
              />
            )}
          </div>
        );
      }}
    </Loaded>
  );
}

function Row({
  history,
  moment,
  ...chosen
}: {
  history: History;
  moment: Moment;
  from: string;
  to: string;
}): JSX.Element {
  const title = visible(moment.title);
  const radio = (side: "from" | "to"): JSX.Element =>
    moment[side] ? (
      <input
        type="radio"
        name={side}
        aria-label={`Compare ${side} ${title}`}
        checked={moment[side] === chosen[side]}
        onChange={() => navigate(hereWith({ ...chosen, [side]: moment[side] }), { replace: true })}
      />
    ) : (
      <span />
    );
  const { from, to } = moment;
  const isChosen = from === chosen.from || to === chosen.to;
  return (
    <li class={isChosen ? "moment chosen" : "moment"}>
      {radio("from")}
      {radio("to")}
      <div>
        <div class="title" title={title}>
          <Icon name={moment.icon} />
          <span>{title}</span>
        </div>
        <small>
          {moment.kind}
          {moment.time && " · "}
          {moment.time && <Time at={moment.time} />}
        </small>
        <div class="links">
          {from && from !== to && <Link to={hereWith({ from, to })}>Changes</Link>}
          {to && !to.startsWith(FORK) && (
            <Link to={withQuery(`${history.base}/files`, { at: to !== NOW && to })}>Files</Link>
          )}
          {from && from !== NOW && history.writable && (
            <Button onClick={() => openDialog(<RestoreDialog history={history} at={from} />)}>
              {from === to ? "Restore" : "Undo"}
            </Button>
          )}
          {moment.actions}
        </div>
      </div>
    </li>
  );
}
