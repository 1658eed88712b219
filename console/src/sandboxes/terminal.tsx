import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import type { Job, Sandbox } from "../api/types";
import { Session } from "../terminal/session";
import { visible } from "../text/format";
import { route } from "../text/query";
import { Button } from "../ui/form";
import { Loaded } from "../ui/load";
import { Badge, Card, Empty, Loading, Note } from "../ui/parts";
import { navigate } from "../ui/router";
import { post } from "./actions";
import { useJobs } from "./jobs";

/** A shell is a service, so that one which is left open does not keep its sandbox from an idle pause. */
async function openShell(box: Sandbox): Promise<void> {
  const shell = {
    script: 'exec "$(command -v bash || echo sh)"',
    env: { TERM: "xterm-256color" },
    terminal: {},
    service: true,
  };
  const job = await call<Job>("POST", route`/sandboxes/${box.name}/jobs`, shell);
  announceChange();
  navigate(route`/sandboxes/${box.name}/terminal/${job.id}`);
}

/** The URL names the terminal's job, so a reload comes back to it. */
export function TerminalTab({ box, jobID }: { box: Sandbox; jobID?: string }): JSX.Element {
  const actions = (
    <>
      {box.state === "running" && (
        <Button icon="plus" onClick={() => openShell(box)}>
          New shell
        </Button>
      )}
      {box.state === "paused" && (
        <Button icon="play" onClick={() => post(box.name, "resume")}>
          Resume and attach
        </Button>
      )}
    </>
  );
  if (!jobID) return <NoTerminalChosen box={box} actions={actions} />;
  return <Screen key={jobID} box={box} jobID={jobID} actions={actions} />;
}

/** Goes on to the newest terminal that is open, if there is one. */
function NoTerminalChosen({ box, actions }: { box: Sandbox; actions: JSX.Element }): JSX.Element {
  const jobs = useJobs(box);
  const open = jobs.value?.find((job) => job.terminal && !job.done);
  useEffect(() => open && navigate(route`/sandboxes/${box.name}/terminal/${open.id}`, { replace: true }), [open?.id]);
  return (
    <Loaded from={jobs}>
      {() =>
        open ? (
          <Loading />
        ) : (
          <Card title="Terminal" actions={actions}>
            <Empty icon="terminal" title="No terminal is open">
              {box.state === "running"
                ? "A shell goes on when you leave this page, and when the sandbox pauses."
                : `The sandbox is ${box.state}, and a shell needs it to run.`}
            </Empty>
          </Card>
        )
      }
    </Loaded>
  );
}

function Screen({ box, jobID, actions }: { box: Sandbox; jobID: string; actions: JSX.Element }): JSX.Element {
  const element = useRef<HTMLDivElement>(null);
  const [session, setSession] = useState<Session>();
  const [status, setStatus] = useState<Session["status"]["value"]>({ is: "connecting" });
  useEffect(() => {
    const opened = new Session(element.current as HTMLElement, route`/sandboxes/${box.name}/jobs/${jobID}`);
    opened.status.subscribe(setStatus);
    setSession(opened);
    return () => opened.close();
  }, []);
  // To attach to a paused sandbox could wake it.
  const running = box.state === "running";
  useEffect(() => (running ? session?.attach() : undefined), [session, running]);

  const text = running || status.is === "ended" ? status.is : box.state;
  const title = (
    <span class="row">
      Terminal <Badge tone={text === "connected" ? "good" : text === "ended" ? "plain" : "warn"}>{text}</Badge>
    </span>
  );
  return (
    <>
      <Card title={title} actions={actions}>
        {status.why && (running || status.is === "ended") && <Note tone="plain">{visible(status.why)}</Note>}
        <div class="terminal-frame">
          <div ref={element} />
        </div>
      </Card>
      <p class="muted">Shift+Esc moves the focus out of the terminal.</p>
    </>
  );
}
