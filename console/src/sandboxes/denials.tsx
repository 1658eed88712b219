import type { JSX } from "preact";
import { lines } from "../api/http";
import type { Sandbox, SandboxEvent } from "../api/types";
import { count, visible } from "../text/format";
import { Dialog, openDialog } from "../ui/dialog";
import { Button } from "../ui/form";
import { Loaded, useLoad } from "../ui/load";
import { usePaged } from "../ui/pager";
import { Badge, Card, Empty, Table, Time } from "../ui/parts";
import { post } from "./actions";

type Denial = SandboxEvent & { times: number };

/** The last denial of each action and target, the newest first. */
async function listDenials(box: Sandbox, signal: AbortSignal): Promise<Denial[]> {
  const denials = new Map<string, Denial>();
  for await (const event of lines<SandboxEvent>("/events", { sandbox: box.name }, signal)) {
    if (event.type !== "denied" || event.actor !== "guest" || event.sandbox_id !== box.id) continue;
    const key = `${event.action} ${event.target}`;
    const times = (denials.get(key)?.times ?? 0) + 1;
    denials.delete(key);
    denials.set(key, { ...event, times });
  }
  return [...denials.values()].reverse();
}

export function Denials({ box }: { box: Sandbox }): JSX.Element {
  const denials = useLoad(box.id, (signal) => listDenials(box, signal), {
    on: (event) => event.type === "denied" && event.sandbox === box.name,
  });
  const [rows, pager] = usePaged(denials.value ?? [], 50);
  const allowed = <span class="muted">It may reach {box.egress?.length ? box.egress.join(", ") : "no host"}.</span>;
  return (
    <Card title="Denied in the last day" actions={allowed}>
      <Loaded from={denials}>
        {() =>
          rows.length === 0 ? (
            <Empty icon="shield" title="Nothing was denied" />
          ) : (
            <Table columns={["Target", "Last?", "What would allow it", ""]}>
              {rows.map((denial) => (
                <Row key={`${denial.action} ${denial.target}`} box={box} denial={denial} />
              ))}
            </Table>
          )
        }
      </Loaded>
      {pager}
    </Card>
  );
}

function Row({ box, denial }: { box: Sandbox; denial: Denial }): JSX.Element {
  const { allow_egress: entry, allow_setting: setting } = denial;
  // The guest chose this name, so the user reads it once more.
  const ask = (): void =>
    openDialog(
      <Dialog title={`Allow ${entry}?`} submit="Allow" action={() => post(box, "update", { add_egress: [entry] })}>
        <p>Every job in {box.name} can then send its files and variables there.</p>
      </Dialog>,
    );
  return (
    <tr>
      <td>
        <code>{visible(denial.target ?? "")}</code>
        <small class="wide">{visible(denial.reason ?? "")}</small>
      </td>
      <td class="wide muted">
        <Time at={denial.time} />
        <small>{count(denial.times, "time")}</small>
        {denial.skipped && <small>and {count(denial.skipped, "uncounted denial")}</small>}
      </td>
      <td>
        {entry && <code>--add-egress {entry}</code>}
        {setting && (
          <small>
            In the daemon's config: <code>{setting}</code>
          </small>
        )}
        {!entry && !setting && <span class="muted">No setting</span>}
      </td>
      <td class="buttons">
        {entry &&
          !setting &&
          (box.egress?.includes(entry) ? <Badge tone="good">allowed</Badge> : <Button onClick={ask}>Allow</Button>)}
      </td>
    </tr>
  );
}
