import type { JSX } from "preact";
import type { Job, State } from "../api/types";
import { Badge, type Tone } from "../ui/parts";

const TONES: Record<State, Tone> = {
  starting: "info",
  resuming: "info",
  running: "good",
  paused: "warn",
  stopped: "plain",
  removing: "plain",
  lost: "bad",
  unreadable: "bad",
};

export const STATES = Object.keys(TONES);

export function StateBadge({ state }: { state: State }): JSX.Element {
  return <Badge tone={TONES[state]}>{state}</Badge>;
}

export function outcome(job: Job): [text: string, tone: Tone] {
  if (!job.done) return [job.service ? "service" : "running", "info"];
  if (job.timed_out) return ["timed out", "bad"];
  if (job.out_of_memory) return ["out of memory", "bad"];
  if (job.interrupted) return ["interrupted", "warn"];
  return [`exit ${job.exit_code}`, job.exit_code ? "bad" : "good"];
}

export function JobBadge({ job }: { job: Job }): JSX.Element {
  const [text, tone] = outcome(job);
  return <Badge tone={tone}>{text}</Badge>;
}
