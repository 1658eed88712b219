import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import type { Merged } from "../api/types";
import { count } from "../text/format";
import { withQuery } from "../text/query";
import { Button, Choice } from "../ui/form";
import { Loaded, useLoad } from "../ui/load";
import { Card, Empty, Note, NotFound } from "../ui/parts";
import { ReportList } from "../ui/report";
import { Link, navigate, usePlace } from "../ui/router";
import { tell } from "../ui/toast";
import { FORK, type History, type Moment } from "./history";

/** `base` is the fork's own path. */
export function forkMoment(
  parent: History,
  { name, created }: { name: string; created: string },
  base: string,
): Moment {
  const actions = (
    <>
      <Link to={`${base}/history`}>Open</Link>
      {parent.writable && <Link to={withQuery(`${parent.base}/merge`, { from: name })}>Merge</Link>}
    </>
  );
  return { icon: "fork", title: name, kind: "Fork", time: created, to: FORK + name, actions };
}

/** Shows what a merge would do, by a dry run, and then does it. */
export function Merge({ history }: { history: History }): JSX.Element {
  const from = usePlace().query.get("from");
  return from ? <Plan key={from} history={history} from={from} /> : <NotFound />;
}

function Plan({ history, from }: { history: History; from: string }): JSX.Element {
  const [prefer, setPrefer] = useState("");
  const [repositories, setRepositories] = useState("");
  const request = { from, prefer: prefer || undefined, exclude: repositories ? [".git"] : [] };
  const send = (dry_run: boolean): Promise<Merged> => call("POST", `${history.base}/merge`, { ...request, dry_run });
  const plan = useLoad(JSON.stringify(request), () => send(true), {
    on: (event) => history.outdatedBy(event) || event.sandbox === from,
  });

  async function merge(): Promise<void> {
    const { conflicts, kept } = await send(false);
    if (conflicts.count) {
      plan.retry();
      throw new Error("There are new conflicts, so nothing was merged.");
    }
    navigate(withQuery(`${history.base}/history`, { from: kept }));
    announceChange();
    tell(kept ? `Merged ${from}. To undo that, restore the snapshot ${kept}.` : "There was nothing to merge.");
  }
  const ready = plan.value && !plan.error && !plan.value.conflicts.count && changes(plan.value) > 0;
  const action = ready && (
    <Button class="primary" icon="fork" onClick={merge}>
      Merge
    </Button>
  );
  return (
    <Card title={`Merge ${from} into ${history.name}`} actions={action}>
      <div class="columns padded">
        <Choice
          label="Where both have changed the same lines"
          value={prefer}
          onChange={setPrefer}
          options={[
            ["", "Merge nothing"],
            ["from", `Take those of ${from}`],
            ["into", `Keep those of ${history.name}`],
          ]}
        />
        <Choice
          label="Git repositories"
          value={repositories}
          onChange={setRepositories}
          options={[
            ["", "Take each whole, from one side"],
            ["exclude", "Merge only the working tree"],
          ]}
        />
      </div>
      <Loaded from={plan}>{(plan) => <Outcome plan={plan} />}</Loaded>
    </Card>
  );
}

function changes({ added, modified, renamed, removed, settled }: Merged): number {
  return added.count + modified.count + renamed.count + removed.count || settled.count;
}

function Outcome({ plan }: { plan: Merged }): JSX.Element {
  if (!plan.conflicts.count && !changes(plan)) return <Empty icon="fork" title="There is nothing to merge" />;
  return (
    <>
      {plan.conflicts.count ? (
        <Note tone="bad">{count(plan.conflicts.count, "conflict")}. Choose a side above, or edit the files first.</Note>
      ) : (
        <Note>This is what the merge would do. A new snapshot keeps the files as they are now.</Note>
      )}
      <ReportList word="conflict" tone="bad" report={plan.conflicts} />
      <ReportList word="settled" tone="info" report={plan.settled} />
      <ReportList word="added" tone="good" report={plan.added} />
      <ReportList word="modified" tone="warn" report={plan.modified} />
      <ReportList word="renamed" tone="info" report={plan.renamed} />
      <ReportList word="removed" tone="bad" report={plan.removed} />
    </>
  );
}
