import type { JSX } from "preact";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import { Files } from "../history/files";
import { Merge } from "../history/merge";
import { Timeline } from "../history/timeline";
import { workspaceHistory } from "../history/workspace";
import { bytes, count } from "../text/format";
import { route } from "../text/query";
import { Dialog, openDialog, Stakes } from "../ui/dialog";
import { Button, Field, type Values } from "../ui/form";
import { Loaded } from "../ui/load";
import { Card, Empty, NotFound, PageHeader, Tabs } from "../ui/parts";
import { Link } from "../ui/router";
import { DownloadButton, UploadDialog } from "./archives";
import { InUseBadge, useWorkspaces } from "./list";

const VIEWS = new Map([
  ["history", Timeline],
  ["files", Files],
  ["merge", Merge],
]);

function ForkDialog({ name }: { name: string }): JSX.Element {
  async function fork(values: Values): Promise<void> {
    await call("POST", route`/workspaces/${name}/fork`, { name: values.text("name") });
    announceChange();
    values.leadTo(route`/workspaces/${values.text("name")}/files`);
  }
  return (
    <Dialog title={`Fork ${name}`} submit="Fork" action={fork}>
      <p>The fork starts with the same files, and copies no data.</p>
      <Field label="Name of the fork" name="name" initial={`${name}-fork`} required />
    </Dialog>
  );
}

function RemoveDialog({ name }: { name: string }): JSX.Element {
  async function remove(values: Values): Promise<void> {
    await call("DELETE", route`/workspaces/${name}`);
    values.leadTo("/workspaces");
    announceChange();
  }
  return (
    <Dialog title={`Remove ${name}?`} submit="Remove" danger action={remove}>
      <Stakes
        lost={["Every file of it and every snapshot, also for a stopped sandbox that uses it"]}
        kept={["Its forks"]}
      />
      <p>This cannot be undone.</p>
    </Dialog>
  );
}

export function WorkspacePage({ name, tab }: { name: string; tab: string }): JSX.Element {
  const workspaces = useWorkspaces();
  const workspace = workspaces.value?.find((other) => other.name === name);
  const View = VIEWS.get(tab) ?? NotFound;
  const about = workspace && (
    <>
      {bytes(workspace.bytes)}, {count(workspace.inodes, "inode")} ·{" "}
      <Link to={`/sandboxes?q=${name}`}>search the sandboxes for it</Link>
    </>
  );
  return (
    <>
      <PageHeader title={name} about={about} beside={workspace && <InUseBadge workspace={workspace} />}>
        {workspace && (
          <>
            <Button icon="upload" onClick={() => openDialog(<UploadDialog into={name} />)}>
              Upload
            </Button>
            <DownloadButton name={name} />
            <Button icon="fork" onClick={() => openDialog(<ForkDialog name={name} />)}>
              Fork
            </Button>
            <Button icon="trash" onClick={() => openDialog(<RemoveDialog name={name} />)}>
              Remove
            </Button>
          </>
        )}
      </PageHeader>
      <Loaded from={workspaces}>
        {() =>
          workspace ? (
            <>
              <Tabs
                base={route`/workspaces/${name}`}
                tabs={["History", "Files"]}
                current={tab === "merge" ? "history" : tab}
              />
              <View history={workspaceHistory(name)} />
            </>
          ) : (
            <Card>
              <Empty icon="folder" title="There is no workspace of this name" />
            </Card>
          )
        }
      </Loaded>
    </>
  );
}
