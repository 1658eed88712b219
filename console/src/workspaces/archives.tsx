import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import { announceChange } from "../api/events";
import { download, upload } from "../api/http";
import type { Hydrated } from "../api/types";
import { bytes, count } from "../text/format";
import { route, withQuery } from "../text/query";
import { Dialog, openDialog } from "../ui/dialog";
import { Button, Check, Field, type Values } from "../ui/form";
import { ReportList } from "../ui/report";
import { tell } from "../ui/toast";

export function DownloadButton({ name, brief }: { name: string; brief?: boolean }): JSX.Element {
  const save = (): Promise<void> => download(route`/workspaces/${name}/archive`);
  return (
    <Button class={brief ? "quiet" : ""} icon="download" label={brief ? `Download ${name}` : undefined} onClick={save}>
      {!brief && "Download"}
    </Button>
  );
}

function Differences({ result }: { result: Hydrated }): JSX.Element {
  return (
    <Dialog title="Some members were not taken as they are" submit="OK" action={async () => {}}>
      <ReportList word="left out" tone="bad" report={result.left_out} />
      <ReportList word="changed" tone="warn" report={result.changed} />
    </Dialog>
  );
}

export function UploadDialog({ into }: { into?: string }): JSX.Element {
  const [progress, setProgress] = useState<{ sent: number; size: number }>();
  const [closed] = useState(new AbortController());
  useEffect(() => () => closed.abort(new Error("The upload was cancelled, and nothing has changed.")), []);

  async function send(values: Values): Promise<void> {
    const [name, file] = [into ?? values.text("name"), values.data.get("archive") as File];
    const url = withQuery(route`/workspaces/${name}/archive`, { merge: values.checked("merge") });
    const show = (sent: number): void => setProgress({ sent, size: file.size });
    show(0);
    const result = await upload<Hydrated>(url, file, show, closed.signal).finally(() => setProgress(undefined));
    values.leadTo(route`/workspaces/${name}/files`);
    announceChange();
    const kept = result.kept ? ` The earlier files are in the snapshot ${result.kept}.` : "";
    tell(`Unpacked ${count(result.members, "member")}, ${bytes(result.bytes)}.${kept}`);
    if (result.left_out || result.changed) openDialog(<Differences result={result} />);
  }
  return (
    <Dialog title={into ? `Upload into ${into}` : "Upload an archive"} submit="Upload" action={send}>
      <Field label="Archive" name="archive" type="file" required hint="A tar file, which may be compressed." />
      {!into && (
        <Field label="Workspace" name="name" required hint="A new one, or one whose files the archive is to replace." />
      )}
      <Check name="merge">Keep the files that the archive lacks</Check>
      <p class="muted">Otherwise the archive replaces them all. Either way, a snapshot keeps what was there.</p>
      {progress && (
        <label class="field">
          {progress.sent < progress.size
            ? `Sent ${bytes(progress.sent)} of ${bytes(progress.size)}. Closing this cancels it.`
            : "Storing…"}
          <progress value={progress.sent} max={progress.size} />
        </label>
      )}
    </Dialog>
  );
}
