import type { JSX } from "preact";
import { useLayoutEffect, useMemo, useRef } from "preact/hooks";
import { lines } from "../api/http";
import type { Job, JobEvent, Sandbox } from "../api/types";
import { plainOutput } from "../text/format";
import { route } from "../text/query";
import { Loaded, useLoad } from "../ui/load";
import { Note } from "../ui/parts";

/** What is shown, from the end: the lines of both streams, and the characters of each. */
const [MOST_LINES, MOST_CHARACTERS] = [5000, 200_000];

interface Tail {
  stdout: string;
  stderr: string;
  cut: boolean;
}

async function readTail(box: Sandbox, job: Job, signal: AbortSignal): Promise<Tail> {
  const decoders = { stdout: new TextDecoder(), stderr: new TextDecoder() };
  const tail = { stdout: "", stderr: "", cut: false };
  let unread = job.stdout_bytes + job.stderr_bytes;
  const events = lines<JobEvent>(route`/sandboxes/${box.name}/logs`, { job: job.id, tail: MOST_LINES }, signal);
  for await (const { stream = "stdout", data = "" } of events) {
    const bytes = Uint8Array.from(atob(data), (c) => c.charCodeAt(0));
    const text = tail[stream] + decoders[stream].decode(bytes, { stream: true });
    tail[stream] = text.slice(-MOST_CHARACTERS);
    tail.cut ||= text.length > MOST_CHARACTERS;
    unread -= bytes.length;
  }
  return { ...tail, cut: tail.cut || unread > 0 };
}

/** It reads again when the job has written more. To follow would keep the sandbox awake, and hold a connection. */
export function Output({ box, job }: { box: Sandbox; job: Job }): JSX.Element {
  const version = `${box.state} ${job.stdout_bytes + job.stderr_bytes}`;
  return (
    <Loaded from={useLoad(job.id, (signal) => readTail(box, job, signal), { version })}>
      {({ stdout, stderr, cut }) => (
        <>
          {cut && <Note tone="plain">Earlier output is left out.</Note>}
          {stdout && <Stream text={stdout} />}
          {stderr && <small class="stream-name">Standard error</small>}
          {stderr && <Stream text={stderr} />}
          {!cut && !stdout && !stderr && (
            <p class="padded muted">{job.done ? "It printed nothing." : "No output yet."}</p>
          )}
        </>
      )}
    </Loaded>
  );
}

/** It stays scrolled to its end, unless the user has scrolled away. */
function Stream({ text }: { text: string }): JSX.Element {
  const element = useRef<HTMLPreElement>(null);
  const pre = element.current;
  const wasAtEnd = !pre || pre.scrollHeight - pre.scrollTop - pre.clientHeight < 8;
  useLayoutEffect(() => {
    if (wasAtEnd) element.current?.scrollTo(0, element.current.scrollHeight);
  }, [text]);
  return (
    <pre class="text output" ref={element} tabIndex={0}>
      {useMemo(() => plainOutput(text), [text])}
    </pre>
  );
}
