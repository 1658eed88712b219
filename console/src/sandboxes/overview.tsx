import { type ComponentChildren, Fragment, type JSX } from "preact";
import { get } from "../api/http";
import type { Sandbox, Stats } from "../api/types";
import { bytes, count, duration } from "../text/format";
import { route } from "../text/query";
import { Loaded, useLoad } from "../ui/load";
import { Card, Empty, Labels, Time } from "../ui/parts";
import { PLOT_SPAN_MS, Plot } from "../ui/plot";
import { Link } from "../ui/router";

type Sample = Stats & { time: number };

/** The daemon keeps no measurements, so the plots have what this tab has seen of the sandbox that it showed last. */
let seen = { id: "", samples: [] as Sample[] };

async function sample(box: Sandbox, signal: AbortSignal): Promise<Sample[]> {
  const latest = { ...(await get<Stats>(route`/sandboxes/${box.name}/stats`, {}, signal)), time: Date.now() };
  const earlier = seen.id === box.id ? seen.samples.filter(({ time }) => time > latest.time - PLOT_SPAN_MS) : [];
  seen = { id: box.id, samples: latest.state === "running" ? [...earlier, latest] : earlier };
  return seen.samples;
}

export function Overview({ box }: { box: Sandbox }): JSX.Element {
  return (
    <>
      {box.state === "running" ? (
        <Plots box={box} />
      ) : (
        <Card>
          <Empty icon="pause" title={`It is ${box.state}`}>
            Its use of CPU and memory is plotted here while it runs.
          </Empty>
        </Card>
      )}
      <Details box={box} />
      {box.notices && (
        <Card title="Notices">
          <ul class="padded">
            {box.notices.map((notice) => (
              <li key={notice}>{notice}</li>
            ))}
          </ul>
        </Card>
      )}
    </>
  );
}

function Plots({ box }: { box: Sandbox }): JSX.Element {
  const samples = useLoad(box.id, (signal) => sample(box, signal), { everyMs: 1500 });
  return (
    <Loaded from={samples}>
      {(samples) => {
        const last = samples.at(-1);
        return (
          last && (
            <>
              <div class="columns">
                <Plot
                  title="CPU"
                  color="series-0"
                  points={samples.map((s) => [s.time, s.cpu_percent])}
                  most={100 * last.cpus}
                  format={(percent) => `${Math.round(percent)}%`}
                />
                <Plot
                  title="Memory"
                  color="series-1"
                  points={samples.map((s) => [s.time, s.memory_bytes])}
                  most={last.memory_limit_bytes}
                  format={bytes}
                />
              </div>
              <dl class="figures">
                <Figure name="Root disk" value={`${bytes(last.disk_bytes)} of ${bytes(last.disk_limit_bytes)}`} />
                <Figure name="Workspace" value={bytes(last.workspace_bytes)} />
                <Figure name="Jobs' processes and threads" value={String(last.tasks)} />
              </dl>
            </>
          )
        );
      }}
    </Loaded>
  );
}

function Figure({ name, value }: { name: string; value: string }): JSX.Element {
  return (
    <div class="card">
      <dt>{name}</dt>
      <dd>{value}</dd>
    </div>
  );
}

function Details({ box }: { box: Sandbox }): JSX.Element {
  const named = box.workspace && !/[@:]/.test(box.workspace);
  const facts: Record<string, ComponentChildren> = {
    Workspace: (
      <>
        {named ? (
          <Link to={route`/workspaces/${box.workspace ?? ""}`}>{box.workspace}</Link>
        ) : (
          (box.workspace ?? "Private")
        )}
        , at <code>{box.workspace_path}</code>
      </>
    ),
    Buckets: box.mounts?.map((mount) => `${mount.source} at ${mount.path}`).join(", "),
    Machine: `${count(box.cpus, "CPU")}, ${bytes(box.memory_mib * 2 ** 20)} of memory, ${bytes(box.disk_bytes)} of disk`,
    "Runs on": box.platform && `${box.platform.driver} ${box.platform.version} (${box.platform.accelerator})`,
    User: box.user,
    Labels: box.labels && <Labels labels={box.labels} />,
    "Fork of": box.forked_from && <Link to={route`/sandboxes/${box.forked_from}/history`}>{box.forked_from}</Link>,
    "From checkpoint": box.from,
    Created: <Time at={box.created} />,
    "Last change of state": <Time at={box.changed} />,
    "Time to live":
      box.ttl_left_seconds && `${duration(box.ttl_left_seconds)} of running, then ${box.on_ttl ?? "remove"}`,
  };
  return (
    <Card title="Details">
      <dl class="facts padded">
        {Object.entries(facts).map(
          ([name, value]) =>
            Boolean(value) && (
              <Fragment key={name}>
                <dt>{name}</dt>
                <dd>{value}</dd>
              </Fragment>
            ),
        )}
      </dl>
    </Card>
  );
}
