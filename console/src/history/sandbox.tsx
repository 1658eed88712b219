import type { JSX } from "preact";
import { get } from "../api/http";
import type { Checkpoint, Job, Sandbox, Snapshot } from "../api/types";
import { post } from "../sandboxes/actions";
import { outcome } from "../sandboxes/badges";
import { CreateDialog } from "../sandboxes/create";
import { listJobs } from "../sandboxes/jobs";
import { route } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Check, Field, type Values } from "../ui/form";
import { Link } from "../ui/router";
import { type History, type Moment, NOW, snapshotMoment, treeName } from "./history";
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

function checkpointMoment(box: Sandbox, checkpoint: Checkpoint): Moment {
  const { name, cold, created, problem } = checkpoint;
  const moment: Moment = { icon: "flag", title: name, kind: cold ? "Cold checkpoint" : "Checkpoint", time: created };
  if (problem) return { ...moment, kind: `Unusable checkpoint: ${problem}` };
  const actions = (
    <>
      <Button onClick={() => openDialog(<RollbackDialog box={box} checkpoint={checkpoint} />)}>Roll back</Button>
      <Button onClick={() => openDialog(<CreateDialog from={name} />)}>New sandbox</Button>
    </>
  );
  return { ...moment, from: `checkpoint:${name}`, to: `checkpoint:${name}`, actions };
}

function RollbackDialog({ box, checkpoint }: { box: Sandbox; checkpoint: Checkpoint }): JSX.Element {
  const { name, cold } = checkpoint;
  const rollBack = (values: Values): Promise<Sandbox> =>
    post(box, "rollback", { checkpoint: name, cold: values.checked("cold") });
  return (
    <Dialog title={`Roll ${box.name} back to ${name}?`} submit="Roll back" danger action={rollBack}>
      <p>
        {box.read_only ? "Its disk goes back" : "Its disk and workspace go back"}
        {cold ? ". The checkpoint has no memory, so no process goes on." : ", and so does its memory."}
      </p>
      <Stakes
        lost={[box.state === "running" && "Its open network connections"]}
        kept={[
          "What this replaces, as a new checkpoint to which you can return",
          Boolean(box.mounts?.length) && "The objects in its buckets, as they are now",
        ]}
      />
      {!cold && <Check name="cold">Boot it afresh, without the checkpoint's memory</Check>}
    </Dialog>
  );
}

function CheckpointDialog({ box }: { box: Sandbox }): JSX.Element {
  const take = (values: Values): Promise<object> => post(box, "checkpoints", { name: values.text("name") });
  return (
    <Dialog title="New checkpoint" submit="Take it" action={take}>
      <p>A checkpoint keeps the whole machine: its disk, its workspace and, unless it is stopped, its memory.</p>
      <Field label="Name" name="name" required />
    </Dialog>
  );
}

export function sandboxHistory(box: Sandbox): History {
  const base = route`/sandboxes/${box.name}`;
  const own = (point: string): string => (point === NOW ? "" : point);
  const tree = (point: string): string => treeName(box.name, point);
  const history: History = {
    name: box.name,
    base,
    writable: !box.read_only,
    actions: <Button onClick={() => openDialog(<CheckpointDialog box={box} />)}>Checkpoint</Button>,
    version: box.state,
    outdatedBy: (event) => event.sandbox === box.name && !["denied", "update"].includes(event.type ?? ""),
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
    restore: async (snapshot, paths) => (await post<{ kept: string }>(box, "restore", { snapshot, paths })).kept,
  };
  return history;
}
