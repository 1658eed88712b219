// The changes of a sandbox's state. Each that loses something first says what.
import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import type { Sandbox } from "../api/types";
import { route, withQuery } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Field, type Values } from "../ui/form";
import type { IconName } from "../ui/icon";
import { navigate } from "../ui/router";
import { tell } from "../ui/toast";

/** Makes a call that changes a sandbox. The daemon reports a notice once, so it stays on the screen. */
export async function change<T extends { notices?: string[] }>(name: string, request: Promise<T>): Promise<T> {
  try {
    const reply = await request;
    for (const notice of reply.notices ?? []) tell(`${name}: ${notice}`, "warn");
    return reply;
  } finally {
    announceChange(name);
  }
}

export function post(name: string, verb: string, body?: object): Promise<Sandbox> {
  return change(name, call<Sandbox>("POST", route`/sandboxes/${name}/${verb}`, body));
}

type Props = { box: Sandbox };

export const MEMORY = "Its memory, with every process and running job";

function PauseDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Pause ${box.name}?`} submit="Pause" action={() => post(box.name, "pause")}>
      <Stakes
        lost={["Its open network connections"]}
        kept={["Its memory, jobs and terminals, which go on when it resumes", "Its disk and workspace"]}
      />
    </Dialog>
  );
}

function StopDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Stop ${box.name}?`} submit="Stop" danger action={() => post(box.name, "stop")}>
      <Stakes lost={[MEMORY]} kept={["Its disk and workspace, on which it can start again"]} />
    </Dialog>
  );
}

function RestartLostDialog({ box }: Props): JSX.Element {
  return (
    <Dialog title={`Start ${box.name}?`} submit="Start" action={() => post(box.name, "start")}>
      <Stakes
        lost={[MEMORY, "The last writes before it was lost, if they were not synced"]}
        kept={["Its workspace and its disk, as after a power cut"]}
      />
    </Dialog>
  );
}

function RemoveDialog({ box }: Props): JSX.Element {
  const workspace = box.workspace ?? "";
  const isPrivate = !workspace || (workspace.includes("@") && !workspace.startsWith("s3://") && !box.read_only);
  async function remove(): Promise<void> {
    const page = route`/sandboxes/${box.name}`;
    await change(box.name, call("DELETE", withQuery(page, { id: box.id })));
    if (`${location.pathname}/`.includes(`${page}/`)) navigate("/sandboxes");
    tell(`Removed ${box.name}.`);
  }
  return (
    <Dialog title={`Remove ${box.name}?`} submit="Remove" danger action={remove}>
      <Stakes
        lost={[
          isPrivate && `Its private workspace: every file in ${box.workspace_path}, and every snapshot`,
          "Its root disk, its jobs' output and its periodic checkpoints",
          box.state !== "stopped" && MEMORY,
        ]}
        kept={[workspace !== "" && `The workspace ${workspace}`, "Its forks, and the checkpoints that you made"]}
      />
      <p>This cannot be undone.</p>
    </Dialog>
  );
}

function ForkDialog({ box }: Props): JSX.Element {
  async function fork(values: Values): Promise<void> {
    const name = values.text("name");
    await change(name, call("POST", route`/sandboxes/${box.name}/fork`, { name }));
    navigate(route`/sandboxes/${name}`);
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
  const actions: [string, IconName, states: string, () => unknown][] = [
    ["Pause", "pause", "running", ask(PauseDialog)],
    ["Resume", "play", "paused", () => post(box.name, "resume")],
    ["Start", "play", "stopped", () => post(box.name, "start")],
    ["Start", "play", "lost", ask(RestartLostDialog)],
    ["Fork", "fork", "running paused", ask(ForkDialog)],
    ["Stop", "stop", "running paused", ask(StopDialog)],
    ["Remove", "trash", box.state, ask(RemoveDialog)],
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
