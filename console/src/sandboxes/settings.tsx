import type { JSX } from "preact";
import { useState } from "preact/hooks";
import type { Sandbox } from "../api/types";
import { editablePairs, formatPairs, parseList, parsePairs } from "../text/fields";
import { Choice, Field, Form, type Values } from "../ui/form";
import { Card, Note } from "../ui/parts";
import { tell } from "../ui/toast";
import { post } from "./actions";
import { EGRESS_HINT } from "./create";

const GIB = 2 ** 30;

/** What each field shows at first. */
function fieldsOf(box: Sandbox) {
  const minutes = (seconds?: number): string => (seconds ? String(Number((seconds / 60).toFixed(2))) : "");
  const next = { ...box, ...box.pending };
  return {
    labels: formatPairs(editablePairs(box.labels)).join("\n"),
    egress: (box.egress ?? []).join("\n"),
    secrets: (box.secrets ?? []).join("\n"),
    idle: minutes(box.idle_pause_seconds),
    ttl: minutes(box.ttl_left_seconds),
    expire: minutes(box.expire_paused_seconds),
    on_ttl: box.on_ttl ?? "remove",
    memory: String(next.memory_mib),
    cpus: String(next.cpus),
    disk: String(next.disk_bytes / GIB),
  };
}

/** The update has only what the user has edited, so that it undoes nobody else's. */
function updateFor(box: Sandbox, values: Values): object {
  const shown = fieldsOf(box);
  const edited = (name: keyof typeof shown): boolean => values.text(name) !== shown[name].trim();
  const scaled = (name: keyof typeof shown, unit: number): number | undefined =>
    edited(name) ? Math.round((values.number(name) ?? 0) * unit) : undefined;
  const listEdit = (name: "egress" | "secrets"): object => {
    const [before, after] = [box[name] ?? [], parseList(values.text(name))];
    return {
      [`add_${name}`]: after.filter((item) => !before.includes(item)),
      [`remove_${name}`]: before.filter((item) => !after.includes(item)),
    };
  };
  const [oldLabels, labels] = [editablePairs(box.labels), parsePairs(values.text("labels"), "Labels")];
  return {
    id: box.id,
    labels: Object.fromEntries(Object.entries(labels).filter(([name, value]) => oldLabels[name] !== value)),
    remove_labels: Object.keys(oldLabels).filter((name) => !Object.hasOwn(labels, name)),
    env: parsePairs(values.text("env"), "Variables to set"),
    remove_env: parseList(values.text("remove_env")),
    ...listEdit("egress"),
    ...listEdit("secrets"),
    idle_pause_seconds: scaled("idle", 60),
    ttl_seconds: scaled("ttl", 60),
    expire_paused_seconds: scaled("expire", 60),
    on_ttl: edited("on_ttl") ? values.text("on_ttl") : undefined,
    memory_mib: scaled("memory", 1),
    cpus: scaled("cpus", 1),
    disk_bytes: scaled("disk", GIB),
  };
}

export function Settings({ box }: { box: Sandbox }): JSX.Element {
  // The form keeps the settings that it was opened with, while the user types.
  const [base, setBase] = useState({ box, saves: 0 });
  async function save(values: Values): Promise<void> {
    const saved = await post(box, "update", updateFor(base.box, values));
    setBase({ box: saved, saves: base.saves + 1 });
    tell("Saved.");
  }
  return (
    <Form key={base.saves} submit="Save" action={save}>
      <Fields box={base.box} />
    </Form>
  );
}

function Fields({ box }: { box: Sandbox }): JSX.Element {
  const shown = fieldsOf(box);
  const [onTTL, setOnTTL] = useState(shown.on_ttl);
  const variables = box.env_names?.length
    ? `It has ${box.env_names.join(", ")}. Values are never shown.`
    : "It has none.";
  const allFit = formatPairs(editablePairs(box.labels)).length === formatPairs(box.labels).length;
  const labelsHint = `One NAME=VALUE on each line.${allFit ? "" : " Those that do not fit that form stay as they are."}`;
  return (
    <>
      <Card title="Labels and access">
        <div class="columns padded">
          <Field label="Labels" name="labels" type="lines" initial={shown.labels} hint={labelsHint} />
          <Field label="Hosts that it may reach" name="egress" type="lines" initial={shown.egress} hint={EGRESS_HINT} />
        </div>
      </Card>
      <Card title="For new jobs">
        <div class="columns padded">
          <Field label="Variables to set" name="env" type="lines" placeholder="NAME=VALUE" hint={variables} />
          <Field label="Variables to remove" name="remove_env" type="lines" hint="Their names." />
          <Field label="Secrets" name="secrets" type="lines" initial={shown.secrets} hint="Their names." />
        </div>
      </Card>
      <Card title="Lifetime, in minutes">
        <div class="columns padded">
          <Field label="Pause when idle for" name="idle" type="number" initial={shown.idle} placeholder="Never" />
          <Field
            label="Remove when paused for"
            name="expire"
            type="number"
            initial={shown.expire}
            placeholder="Never"
          />
          <Field label="Running time left" name="ttl" type="number" initial={shown.ttl} placeholder="No limit" />
          <Choice
            label="When that runs out"
            name="on_ttl"
            value={onTTL}
            onChange={setOnTTL}
            options={[
              ["remove", "Remove it"],
              ["pause", "Pause it"],
              ["stop", "Stop it"],
            ]}
          />
        </div>
      </Card>
      <Card title="Machine, from the next boot">
        {box.pending && <Note>These are not yet in force. Stop the sandbox and start it.</Note>}
        <div class="columns padded">
          <Field label="Memory in MiB" name="memory" type="number" initial={shown.memory} required />
          <Field label="CPUs" name="cpus" type="number" initial={shown.cpus} required />
          <Field
            label="Root disk in GiB"
            name="disk"
            type="number"
            initial={shown.disk}
            required
            hint="It can only grow."
          />
        </div>
      </Card>
    </>
  );
}
