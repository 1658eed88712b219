import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Job, Sandbox } from "../api/types";
import { Attachment, type Status } from "../terminal/attachment";
import { visible } from "../text/format";
import { route } from "../text/query";
import { Button } from "../ui/form";
import { type Load, Loaded } from "../ui/load";
import { Badge, Card, Empty, Loading, Note } from "../ui/parts";
import { Link, navigate } from "../ui/router";
import { post } from "./actions";
import { useJobs } from "./jobs";

function terminalPath(box: Sandbox, job: Job): string {
  return route`/sandboxes/${box.name}/terminal/${job.id}`;
}

/** A shell is a service, so that it keeps its sandbox awake only while a page is attached to it. */
async function openShell(box: Sandbox): Promise<void> {
  const shell = {
    script: 'exec "$(command -v bash || echo sh)"',
    env: { TERM: "xterm-256color" },
    terminal: {},
    service: true,
  };
  navigate(terminalPath(box, await post<Job>(box, "jobs", shell)));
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
        <Button icon="play" onClick={() => post(box, "resume")}>
          Resume and attach
        </Button>
      )}
    </>
  );
  const jobs = useJobs(box);
  const open = jobs.value?.filter((job) => job.terminal && !job.done) ?? [];
  if (!jobID) return <NoTerminalChosen box={box} jobs={jobs} newest={open[0]} actions={actions} />;
  return (
    <>
      {open.some((job) => job.id !== jobID) && (
        <nav class="row" aria-label="Open terminals">
          {open.toReversed().map((job) => (
            <Link key={job.id} class="button" to={terminalPath(box, job)} current={job.id === jobID}>
              Terminal {job.id}
            </Link>
          ))}
        </nav>
      )}
      <Screen key={jobID} box={box} jobID={jobID} actions={actions} />
    </>
  );
}

/** Goes on to the newest terminal that is open, if there is one. */
function NoTerminalChosen(props: { box: Sandbox; jobs: Load<Job[]>; newest?: Job; actions: JSX.Element }): JSX.Element {
  const { box, jobs, newest, actions } = props;
  useEffect(() => newest && navigate(terminalPath(box, newest), { replace: true }), [newest?.id]);
  return (
    <Loaded from={jobs}>
      {() =>
        newest ? (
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
  const [attachment, setAttachment] = useState<Attachment>();
  const [status, setStatus] = useState<Status>({ is: "connecting" });
  useEffect(() => {
    const opened = new Attachment(element.current as HTMLElement, box.name, jobID);
    opened.status.subscribe(setStatus);
    setAttachment(opened);
    return () => opened.close();
  }, []);
  // To attach to a paused sandbox could wake it.
  const running = box.state === "running";
  useEffect(() => (running ? attachment?.attach() : undefined), [attachment, running]);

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
