import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { call, get } from "../api/http";
import type { Checkpoint, Job, Sandbox, Snapshot } from "../api/types";
import { MEMORY, post } from "../sandboxes/actions";
import { outcome } from "../sandboxes/badges";
import { CreateDialog } from "../sandboxes/create";
import { listJobs } from "../sandboxes/jobs";
import { route } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Check, Field, type Values } from "../ui/form";
import { Link } from "../ui/router";
import { FORK, type History, type Moment, NOW, snapshotMoment } from "./history";
import { forkMoment } from "./merge";

export function isRecorded(box: Sandbox, job: Job): boolean {
  return Boolean(box.track_jobs) && job.done && !job.not_recorded;
}

export function jobPoints(job: Job): { from: string; to: string } {
  return { from: `before-job:${job.id}`, to: `after-job:${job.id}` };
}

function jobMoment(box: Sandbox, job: Job): Moment {
  return {
    icon: "terminal",
    title: job.command,
    kind: `Job, ${outcome(job)[0]}`,
    time: job.started,
    ...(job.changed && isRecorded(box, job) && jobPoints(job)),
    actions: <Link to={route`/sandboxes/${box.name}/jobs/${job.id}`}>Output</Link>,
  };
}

function checkpointMoment(box: Sandbox, { name, cold, created, problem }: Checkpoint): Moment {
  const moment: Moment = { icon: "flag", title: name, kind: cold ? "Cold checkpoint" : "Checkpoint", time: created };
  if (problem) return { ...moment, kind: `Unusable checkpoint: ${problem}` };
  const actions = (
    <>
      <Button onClick={() => openDialog(<RollbackDialog box={box} checkpoint={name} />)}>Roll back</Button>
      <Button onClick={() => openDialog(<CreateDialog from={name} />)}>New sandbox</Button>
    </>
  );
  return { ...moment, from: `checkpoint:${name}`, to: `checkpoint:${name}`, actions };
}

function RollbackDialog({ box, checkpoint }: { box: Sandbox; checkpoint: string }): JSX.Element {
  async function rollBack(values: Values): Promise<void> {
    await post(box.name, "rollback", { checkpoint, cold: values.checked("cold") });
  }
  return (
    <Dialog title={`Roll back to ${checkpoint}?`} submit="Roll back" danger action={rollBack}>
      <p>The memory, disk and workspace of {box.name} all go back. Objects in mounted buckets do not.</p>
      <Stakes
        lost={[box.state === "running" && "Its open network connections", box.state === "lost" && MEMORY]}
        kept={["What this replaces, as a new checkpoint to which you can return"]}
      />
      <Check name="cold">Boot it afresh, without the checkpoint's memory</Check>
    </Dialog>
  );
}

function CheckpointDialog({ box }: { box: Sandbox }): JSX.Element {
  async function take(values: Values): Promise<void> {
    await call("POST", route`/sandboxes/${box.name}/checkpoints`, { name: values.text("name") });
    announceChange();
  }
  return (
    <Dialog title="New checkpoint" submit="Take it" action={take}>
      <p>A checkpoint keeps the whole machine: its memory, disk and workspace.</p>
      <Field label="Name" name="name" required />
    </Dialog>
  );
}

export function sandboxHistory(box: Sandbox): History {
  const base = route`/sandboxes/${box.name}`;
  const own = (point: string): string => (point === NOW ? "" : point);
  const tree = (point: string): string =>
    point.startsWith(FORK) ? point.slice(FORK.length) : point === NOW ? box.name : `${box.name}@${point}`;
  const history: History = {
    name: box.name,
    base,
    writable: !box.read_only,
    actions: <Button onClick={() => openDialog(<CheckpointDialog box={box} />)}>Checkpoint</Button>,
    outdatedBy: (event) => event.sandbox === box.name && event.type !== "denied",
    async moments(signal) {
      const [snapshots, checkpoints, forks, jobs] = await Promise.all([
        get<Snapshot[]>(`${base}/snapshots`, {}, signal),
        get<Checkpoint[]>("/checkpoints", { sandbox: box.name }, signal),
        get<Sandbox[]>("/sandboxes", { forked_from: box.name }, signal),
        listJobs(box, signal),
      ]);
      // An older checkpoint is of an earlier sandbox with this name.
      const itsOwn = checkpoints.filter(({ created }) => Date.parse(created) >= Date.parse(box.created));
      return [
        ...snapshots.map(snapshotMoment),
        ...itsOwn.map((checkpoint) => checkpointMoment(box, checkpoint)),
        ...forks.map((fork) => forkMoment(history, fork, route`/sandboxes/${fork.name}`)),
        ...jobs.map((job) => jobMoment(box, job)),
      ];
    },
    diff: (from, to, options, signal) => get(`${base}/diff`, { from: own(from), to: tree(to), ...options }, signal),
    locate: (what, at, path) => [`${base}/history/${what}`, { at: own(at), path }],
    restore: async (snapshot, path) =>
      (await call<{ kept: string }>("POST", `${base}/restore`, { snapshot, paths: path ? [path] : [] })).kept,
  };
  return history;
}
