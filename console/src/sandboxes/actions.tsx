// The changes of a sandbox's state. Each that loses something first says what.
import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { call, get } from "../api/http";
import type { Sandbox, State } from "../api/types";
import { route, withQuery } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Field, type Values } from "../ui/form";
import type { IconName } from "../ui/icon";
import { navigate } from "../ui/router";
import { tell } from "../ui/toast";

/** Awaits a call that changes a sandbox. The daemon reports a notice once, so it stays on the screen. */
export async function awaitChange<T extends object>(name: string, request: Promise<T>): Promise<T> {
  try {
    const reply: T & { notices?: string[] } = await request;
    for (const notice of reply.notices ?? []) tell(`${name}: ${notice}`, "warn");
    return reply;
  } finally {
    announceChange(name);
  }
}

/** Posts to a route of a sandbox. Those go by its name, which another may have taken while a dialog was open. */
export async function post<T extends object = Sandbox>(box: Sandbox, verb: string, body?: object): Promise<T> {
  const base = route`/sandboxes/${box.name}`;
  if ((await get<Sandbox>(base)).id !== box.id) throw new Error(`${box.name} was removed, and another has its name.`);
  return awaitChange(box.name, call<T>("POST", `${base}/${verb}`, body));
}

type Props = { box: Sandbox };

const MEMORY = "Its memory, with every process and running job";

function PauseDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Pause ${box.name}?`} submit="Pause" action={() => post(box, "pause")}>
      <Stakes
        lost={["Its open network connections"]}
        kept={["Its memory, jobs and terminals, which go on when it resumes", "Its disk and workspace"]}
      />
    </Dialog>
  );
}

function StopDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Stop ${box.name}?`} submit="Stop" danger action={() => post(box, "stop")}>
      <Stakes lost={[MEMORY]} kept={["Its disk and workspace, on which it can start again"]} />
    </Dialog>
  );
}

function RestartLostDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Start ${box.name}?`} submit="Start" action={() => post(box, "start")}>
      <Stakes
        lost={[MEMORY, "The last writes before it was lost, if they were not synced"]}
        kept={["Its workspace and its disk, as after a power cut"]}
      />
    </Dialog>
  );
}

/** What a removal loses of each kind of workspace, and what it keeps. */
function workspaceStakes({ workspace, workspace_path, read_only }: Sandbox): [string | false, string | false] {
  const ownFiles = `Its private workspace: every file in ${workspace_path}, and every snapshot`;
  if (!workspace) return [ownFiles, false];
  if (workspace.startsWith("s3://")) return [false, `The objects in ${workspace}`];
  if (read_only) return [false, `The snapshot ${workspace}`];
  if (workspace.includes("@")) return [ownFiles, `The snapshot ${workspace}, which has none of its changes`];
  return ["The snapshots of its first files and of its jobs", `The workspace ${workspace}, with its other snapshots`];
}

function RemoveDialog({ box }: Props): JSX.Element {
  const [lost, kept] = workspaceStakes(box);
  async function remove(): Promise<void> {
    const page = route`/sandboxes/${box.name}`;
    await awaitChange(box.name, call("DELETE", withQuery(page, { id: box.id })));
    if (`${location.pathname}/`.includes(`${page}/`)) navigate("/sandboxes");
    tell(`Removed ${box.name}.`);
  }
  return (
    <Dialog title={`Remove ${box.name}?`} submit="Remove" danger action={remove}>
      <Stakes
        lost={[
          lost,
          "Its root disk, its jobs' output and its periodic checkpoints",
          ["running", "paused", "resuming"].includes(box.state) && MEMORY,
        ]}
        kept={[kept, "Its forks, and the checkpoints that you made"]}
      />
      <p>This cannot be undone.</p>
    </Dialog>
  );
}

function ForkDialog({ box }: Props): JSX.Element {
  async function fork(values: Values): Promise<void> {
    const name = values.text("name");
    await post(box, "fork", { name });
    announceChange(name);
    values.leadTo(route`/sandboxes/${name}`);
  }
  return (
    <Dialog title={`Fork ${box.name}`} submit="Fork" action={fork}>
      <p>
        The fork gets a copy of the memory, disk and workspace. {box.name} loses nothing, and can merge the fork's files
        later.
      </p>
      <Field label="Name of the fork" name="name" initial={`${box.name}-fork`} required />
    </Dialog>
  );
}

/** `brief` gives icons alone, for a row of a list. */
export function Actions({ box, brief }: Props & { brief?: boolean }): JSX.Element {
  const ask = (Question: (props: Props) => JSX.Element) => () => openDialog(<Question box={box} />);
  const actions: [string, IconName, State[], () => unknown][] = [
    ["Pause", "pause", ["running"], ask(PauseDialog)],
    ["Resume", "play", ["paused"], () => post(box, "resume")],
    ["Start", "play", ["stopped"], () => post(box, "start")],
    ["Start", "play", ["lost"], ask(RestartLostDialog)],
    ["Fork", "fork", ["running", "paused"], ask(ForkDialog)],
    ["Stop", "stop", ["running", "paused"], ask(StopDialog)],
    [
      "Remove",
      "trash",
      ["starting", "running", "paused", "resuming", "stopped", "lost", "removing"],
      ask(RemoveDialog),
    ],
  ];
  return (
    <>
      {actions.map(
        ([text, icon, states, run]) =>
          states.includes(box.state) && (
            <Button
              key={text}
              class={brief ? "quiet" : ""}
              icon={icon}
              label={brief ? `${text} ${box.name}` : undefined}
              onClick={run}
            >
              {!brief && text}
            </Button>
          ),
      )}
    </>
  );
}
