import type { JSX } from "preact";
import type { Workspace } from "../api/types";
import { bytes, count } from "../text/format";
import { route } from "../text/query";
import { openDialog } from "../ui/dialog";
import { FilterInput } from "../ui/filter";
import { Button } from "../ui/form";
import { type Load, Loaded, useGet } from "../ui/load";
import { usePaged } from "../ui/pager";
import { Badge, Card, Empty, PageHeader, Table, Time } from "../ui/parts";
import { Link, usePlace } from "../ui/router";
import { DownloadButton, UploadDialog } from "./archives";

export function useWorkspaces(): Load<Workspace[]> {
  return useGet<Workspace[]>("/workspaces", { everyMs: 15_000 });
}

export function WorkspaceList(): JSX.Element {
  const workspaces = useWorkspaces();
  const text = usePlace().query.get("q") ?? "";
  const matching = workspaces.value?.filter(({ name }) => name.toLowerCase().includes(text.trim().toLowerCase()));
  const [rows, pager] = usePaged(matching ?? [], 50);
  return (
    <>
      <PageHeader title="Workspaces" about={workspaces.value && count(workspaces.value.length, "named workspace")}>
        <Button class="primary" icon="upload" onClick={() => openDialog(<UploadDialog />)}>
          Upload an archive
        </Button>
      </PageHeader>
      <Loaded from={workspaces}>
        {(all) => (
          <Card>
            {all.length === 0 ? (
              <Empty icon="folder" title="No workspaces yet" command="snapd create box --workspace work">
                A named workspace outlives its sandboxes. Upload an archive, or name one for a new sandbox.
              </Empty>
            ) : (
              <>
                <div class="toolbar">
                  <FilterInput placeholder="Filter by name" />
                </div>
                {rows.length === 0 ? (
                  <Empty icon="folder" title="No workspace matches" />
                ) : (
                  <Table columns={["Name", "Size", "Inodes?", "Last change?", "State?", ""]}>
                    {rows.map((workspace) => (
                      <Row key={workspace.name} workspace={workspace} />
                    ))}
                  </Table>
                )}
                {pager}
              </>
            )}
          </Card>
        )}
      </Loaded>
    </>
  );
}

export function InUseBadge({ workspace }: { workspace: Workspace }): JSX.Element {
  return (
    <span title={workspace.held_by}>
      <Badge tone={workspace.held_by ? "good" : "plain"}>{workspace.held_by ? "in use" : "free"}</Badge>
    </span>
  );
}

function Row({ workspace }: { workspace: Workspace }): JSX.Element {
  return (
    <tr>
      <td>
        <Link class="name" to={route`/workspaces/${workspace.name}`}>
          {workspace.name}
        </Link>
        {workspace.origin && <small>from {workspace.origin}</small>}
      </td>
      <td>{bytes(workspace.bytes)}</td>
      <td class="wide">{workspace.inodes.toLocaleString("en")}</td>
      <td class="wide muted">
        <Time at={workspace.last_commit ?? workspace.created} />
      </td>
      <td class="wide">
        <InUseBadge workspace={workspace} />
      </td>
      <td class="buttons">
        <DownloadButton name={workspace.name} brief />
      </td>
    </tr>
  );
}
