import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { call } from "../api/http";
import type { Checkpoint } from "../api/types";
import { parseList, parsePairs } from "../text/fields";
import { route } from "../text/query";
import { Dialog } from "../ui/dialog";
import { Check, Choice, Field, type Values } from "../ui/form";
import { useGet } from "../ui/load";
import { Failure } from "../ui/parts";
import { awaitChange } from "./actions";

export const EGRESS_HINT = "Such as pypi.org, *.github.com or db.example:5432.";

async function create(values: Values): Promise<void> {
  const name = values.text("name");
  const listOrDefault = (field: string): string[] | undefined =>
    values.text(field) ? parseList(values.text(field)) : undefined;
  const spec = {
    name,
    from: values.text("from"),
    image: values.text("image"),
    workspace: values.text("workspace"),
    track_jobs: values.checked("track_jobs"),
    cold: values.checked("cold"),
    memory_mib: values.number("memory"),
    cpus: values.number("cpus"),
    egress: listOrDefault("egress"),
    secrets: listOrDefault("secrets"),
    labels: parsePairs(values.text("labels"), "Labels"),
    env: parsePairs(values.text("env"), "Environment"),
  };
  await awaitChange(name, call("POST", "/sandboxes", spec));
  values.leadTo(route`/sandboxes/${name}`);
}

function useNames(path: string): string[] | undefined {
  return useGet<{ name: string }[]>(path).value?.map(({ name }) => name);
}

export function CreateDialog(props: { from?: string }): JSX.Element {
  const [from, setFrom] = useState(props.from ?? "");
  const [images, workspaces] = [useNames("/images"), useNames("/workspaces")];
  const checkpoints = useGet<Checkpoint[]>("/checkpoints");
  const usable = checkpoints.value?.filter(({ kind, problem }) => !problem && kind !== "template" && kind !== "step");
  const source = usable?.find(({ name }) => name === from);
  const needed = source?.cold ? [] : [...(source?.env_names ?? []), ...(source?.secrets ?? [])];
  // The chosen one stays in the list even if it is gone, or the form would silently start from an image.
  const names = [...new Set([...(usable ?? []).map(({ name }) => name), from])].filter(Boolean);
  return (
    <Dialog title="New sandbox" submit="Create" action={create}>
      <Field label="Name" name="name" required />
      <Choice
        label="Start from"
        name="from"
        value={from}
        options={[["", "An image"], ...names.map((name): [string, string] => [name, `Checkpoint ${name}`])]}
        onChange={setFrom}
      />
      {checkpoints.error && <Failure error={checkpoints.error} retry={checkpoints.retry} />}
      {!from && <Field label="Image" name="image" placeholder="The daemon's default" suggestions={images} />}
      <Field
        label="Workspace"
        name="workspace"
        placeholder="A private one"
        hint="A named workspace outlives the sandbox, and is made if it is new."
        suggestions={workspaces}
      />
      <Check name="track_jobs" initial>
        Record which files each job changes
      </Check>
      <details open={needed.length > 0}>
        <summary>More settings</summary>
        <div class="form">
          {needed.length > 0 && <p>Its memory holds {needed.join(", ")}. Give the same again, or boot it afresh.</p>}
          <div class="columns">
            <Field label="Memory in MiB" name="memory" type="number" placeholder="Default" />
            <Field label="CPUs" name="cpus" type="number" placeholder="Default" />
          </div>
          <Field label="Hosts that it may reach" name="egress" hint={EGRESS_HINT} />
          <Field label="Secrets" name="secrets" hint="Their names." />
          <div class="columns">
            <Field label="Labels" name="labels" type="lines" placeholder="NAME=VALUE" />
            <Field label="Environment" name="env" type="lines" placeholder="NAME=VALUE" />
          </div>
          <Check name="cold">Boot it afresh, without saved memory</Check>
        </div>
      </details>
    </Dialog>
  );
}
