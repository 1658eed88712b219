import type { JSX } from "preact";
import type { Sandbox } from "../api/types";
import { Files } from "../history/files";
import { Merge } from "../history/merge";
import { sandboxHistory } from "../history/sandbox";
import { Timeline } from "../history/timeline";
import { route } from "../text/query";
import { Loaded, useGet } from "../ui/load";
import { Card, Empty, Note, NotFound, PageHeader, Tabs } from "../ui/parts";
import { Actions } from "./actions";
import { StateBadge } from "./badges";
import { Denials } from "./denials";
import { Jobs } from "./jobs";
import { changesRecord } from "./live";
import { Overview } from "./overview";
import { Ports } from "./ports";
import { Settings } from "./settings";
import { TerminalTab } from "./terminal";

const TABS = ["Overview", "Terminal", "Jobs", "History", "Files", "Network", "Settings"];

export function SandboxPage({ name, tab, item }: { name: string; tab: string; item?: string }): JSX.Element {
  const base = route`/sandboxes/${name}`;
  const sandbox = useGet<Sandbox>(base, {
    everyMs: 30_000,
    on: (event) => event.sandbox === name && changesRecord(event),
  });
  const box = sandbox.value;
  return (
    <>
      <PageHeader
        title={name}
        beside={box && <StateBadge state={box.state} />}
        about={box && (box.host ? `${box.image} on ${box.host}` : box.image)}
      >
        {box && <Actions box={box} />}
      </PageHeader>
      <Loaded from={sandbox}>
        {(box) => (
          <>
            {[box.reason, ...(box.problems ?? [])].map(
              (problem) =>
                problem && (
                  <Note key={problem} tone="bad">
                    {problem}
                  </Note>
                ),
            )}
            <Tabs base={base} tabs={TABS} current={tab === "merge" ? "history" : tab} />
            <Tab key={box.id} box={box} tab={tab} item={item} />
          </>
        )}
      </Loaded>
    </>
  );
}

function Tab({ box, tab, item }: { box: Sandbox; tab: string; item?: string }): JSX.Element {
  if (box.workspace?.startsWith("s3://") && ["history", "files", "merge"].includes(tab)) {
    return (
      <Card>
        <Empty icon="folder" title="Its workspace is a bucket">
          Objects in a bucket have no history here.
        </Empty>
      </Card>
    );
  }
  switch (tab) {
    case "overview":
      return <Overview box={box} />;
    case "terminal":
      return <TerminalTab box={box} jobID={item} />;
    case "jobs":
      return <Jobs box={box} jobID={item} />;
    case "history":
      return <Timeline history={sandboxHistory(box)} />;
    case "files":
      return <Files history={sandboxHistory(box)} />;
    case "merge":
      return <Merge history={sandboxHistory(box)} />;
    case "network":
      return (
        <>
          <Ports box={box} />
          <Denials box={box} />
        </>
      );
    case "settings":
      return <Settings box={box} />;
    default:
      return <NotFound />;
  }
}
