import type { JSX } from "preact";
import { useEffect, useLayoutEffect, useRef, useState } from "preact/hooks";
import { hasCode, lines } from "../api/http";
import type { Job, JobEvent, Sandbox } from "../api/types";
import { plainOutput } from "../text/format";
import { route } from "../text/query";
import { Failure, Loading, Note } from "../ui/parts";

/** The most characters that are shown, from the end. */
const MOST_SHOWN = 200_000;
const REDRAW_MS = 100;

interface Read {
  text: string;
  cut?: boolean;
  ended?: boolean;
  error?: Error;
}

/** Reads a job's output into `read`, with stdout and stderr in the order of their arrival. */
async function readOutput(name: string, job: string, follow: boolean, read: Read, signal: AbortSignal): Promise<void> {
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  for await (const event of lines<JobEvent>(route`/sandboxes/${name}/logs`, { job, follow }, signal)) {
    const data = Uint8Array.from(atob(event.data ?? ""), (c) => c.charCodeAt(0));
    read.text += decoders[event.stream ?? "stdout"].decode(data, { stream: true });
    read.cut ||= Boolean(event.dropped) || read.text.length > MOST_SHOWN;
    read.text = read.text.slice(-MOST_SHOWN);
  }
}

export function Output({ box, job }: { box: Sandbox; job: Job }): JSX.Element {
  const [shown, show] = useState<Read>();
  const [attempt, setAttempt] = useState(0);
  const running = box.state === "running";
  useEffect(() => {
    const [read, ended]: [Read, AbortController] = [{ text: "" }, new AbortController()];
    const redraw = setInterval(() => show((before) => (before?.text === read.text ? before : { ...read })), REDRAW_MS);
    readOutput(box.name, job.id, running && !job.done, read, ended.signal)
      .catch((error) => {
        if (!hasCode(error, "wrong_state")) read.error = error; // a pause, after which it is read again
      })
      .then(() => {
        clearInterval(redraw);
        if (!ended.signal.aborted) show({ ...read, ended: true });
      });
    return () => ended.abort();
  }, [running, attempt]);

  const element = useRef<HTMLPreElement>(null);
  const pre = element.current;
  const wasAtEnd = !pre || pre.scrollHeight - pre.scrollTop - pre.clientHeight < 8;
  useLayoutEffect(() => {
    if (wasAtEnd) element.current?.scrollTo(0, element.current.scrollHeight);
  }, [shown]);

  if (shown?.error && !shown.text) return <Failure error={shown.error} retry={() => setAttempt(attempt + 1)} />;
  if (!shown?.text && !shown?.cut) {
    if (job.done && !shown?.ended) return <Loading />;
    return <p class="padded muted">{job.done ? "It printed nothing." : "No output yet."}</p>;
  }
  return (
    <>
      {shown.cut && <Note tone="plain">Earlier output is left out.</Note>}
      <pre class="text output" ref={element} tabIndex={0}>
        {plainOutput(shown.text)}
      </pre>
      {shown.error && <Failure error={shown.error} retry={() => setAttempt(attempt + 1)} />}
    </>
  );
}
