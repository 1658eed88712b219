import type { JSX } from "preact";
import { get } from "../api/http";
import type { Job, Sandbox, SandboxEvent } from "../api/types";
import { Diff } from "../history/diff";
import { RestoreDialog } from "../history/restore";
import { isRecorded, jobPoints, sandboxHistory } from "../history/sandbox";
import { visible } from "../text/format";
import { route } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Field, type Values } from "../ui/form";
import { type Load, Loaded, useLoad } from "../ui/load";
import { Card, Empty, Note, Time } from "../ui/parts";
import { Link } from "../ui/router";
import { post } from "./actions";
import { JobBadge } from "./badges";
import { Output } from "./output";

const POLL_MS = 1500;

/** In these states only is there a guest or a record to ask. */
function canListJobs(box: Sandbox): boolean {
  return ["running", "paused", "resuming", "stopped"].includes(box.state);
}

/** A sandbox's jobs, the newest first. */
export async function listJobs(box: Sandbox, signal: AbortSignal): Promise<Job[]> {
  if (!canListJobs(box)) return [];
  const jobs = await get<Job[]>(route`/sandboxes/${box.name}/jobs`, {}, signal);
  for (const job of jobs) job.command = job.command.replace(/^\/bin\/sh -c /, "");
  return jobs.sort((a, b) => Date.parse(b.started) - Date.parse(a.started));
}

export function useJobs(box: Sandbox, everyMs?: number): Load<Job[]> {
  const on = (event: Partial<SandboxEvent>): boolean =>
    event.sandbox === box.name && ["job-start", "job-end", "rollback"].includes(event.type ?? "");
  return useLoad(box.id, (signal) => listJobs(box, signal), { on, everyMs, version: box.state });
}

function RunDialog({ box }: { box: Sandbox }): JSX.Element {
  async function run(values: Values): Promise<void> {
    const job = await post<Job>(box, "jobs", { script: values.text("script") });
    values.leadTo(route`/sandboxes/${box.name}/jobs/${job.id}`);
  }
  return (
    <Dialog title={`Run a command in ${box.name}`} submit="Run" action={run}>
      <Field label="Command" name="script" required hint="It runs in /bin/sh, and goes on if you leave this page." />
    </Dialog>
  );
}

function KillDialog({ box, job }: { box: Sandbox; job: Job }): JSX.Element {
  const kill = (): Promise<object> => post(box, route`jobs/${job.id}/signal`);
  return (
    <Dialog title="Kill this job?" submit="Kill" danger action={kill}>
      <Stakes lost={["Its processes, and what they have not yet written"]} kept={["Its output, and its files"]} />
    </Dialog>
  );
}

export function Jobs({ box, jobID }: { box: Sandbox; jobID?: string }): JSX.Element {
  const run = box.state === "running" && (
    <Button icon="play" onClick={() => openDialog(<RunDialog box={box} />)}>
      Run a command
    </Button>
  );
  // No event tells of output, but the list has each job's count of bytes.
  const jobs = useJobs(box, box.state === "running" ? POLL_MS : undefined);
  return (
    <Loaded from={jobs}>
      {(jobs) => {
        const chosen = jobID ? jobs.find(({ id }) => id === jobID) : jobs[0];
        return jobs.length === 0 ? (
          <Card title="Jobs" actions={run}>
            {canListJobs(box) ? (
              <Empty icon="terminal" title="No jobs yet" command={`snapd exec ${box.name} -- ls`} />
            ) : (
              <Empty icon="terminal" title={`Its jobs cannot be read while it is ${box.state}`} />
            )}
          </Card>
        ) : (
          <div class="split">
            <Card title="Jobs" actions={run}>
              <ul class="picks">
                {jobs.map((job) => (
                  <li key={job.id}>
                    <Link to={route`/sandboxes/${box.name}/jobs/${job.id}`} current={job === chosen}>
                      <code>{visible(job.command)}</code>
                      <span class="row muted">
                        <JobBadge job={job} /> <Time at={job.started} /> {job.changed && <span>· changed files</span>}
                      </span>
                    </Link>
                  </li>
                ))}
              </ul>
            </Card>
            <div class="stack">
              {chosen ? (
                <JobView key={chosen.id} box={box} job={chosen} />
              ) : (
                <Card>
                  <Empty icon="terminal" title="This job is not in the list">
                    A sandbox keeps its last 128 jobs.
                  </Empty>
                </Card>
              )}
            </div>
          </div>
        );
      }}
    </Loaded>
  );
}

function JobView({ box, job }: { box: Sandbox; job: Job }): JSX.Element {
  const live = !job.done && box.state === "running";
  const actions = live && (
    <>
      {job.terminal && (
        <Link class="button" to={route`/sandboxes/${box.name}/terminal/${job.id}`}>
          Attach
        </Link>
      )}
      <Button onClick={() => openDialog(<KillDialog box={box} job={job} />)}>Kill</Button>
    </>
  );
  return (
    <>
      <Card title={<code>{visible(job.command)}</code>} actions={actions}>
        <Output box={box} job={job} />
      </Card>
      <JobChanges box={box} job={job} />
    </>
  );
}

function JobChanges({ box, job }: { box: Sandbox; job: Job }): JSX.Element {
  if (!box.track_jobs) {
    return <Note tone="plain">To see the files that each job changes, create the sandbox with --track-jobs.</Note>;
  }
  if (!job.done) return <Note tone="plain">The files that it changes will be listed here when it ends.</Note>;
  if (!isRecorded(box, job)) return <Note tone="warn">Its changes were not recorded: {job.not_recorded}</Note>;
  if (!job.changed && (box.forked_from || box.from) && Date.parse(job.started) < Date.parse(box.created)) {
    return (
      <Note tone="plain">It began in the sandbox that this one is a copy of, and its changes are not listed here.</Note>
    );
  }
  if (!job.changed) return <Note tone="plain">It changed no file in the workspace.</Note>;
  const [history, { from, to }] = [sandboxHistory(box), jobPoints(job)];
  return (
    <>
      {job.overlapped && <Note>Other jobs ran at the same time, and may have made some of these changes.</Note>}
      <Diff history={history} from={from} to={to} title="Files that it changed">
        {history.writable && (
          <Button onClick={() => openDialog(<RestoreDialog history={history} at={from} />)}>Undo</Button>
        )}
      </Diff>
    </>
  );
}
