import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { announceChange } from "../api/events";
import { call } from "../api/http";
import type { Port, Sandbox } from "../api/types";
import { route } from "../text/query";
import { Dialog, openDialog } from "../ui/dialog";
import { Button, Check, Field } from "../ui/form";
import { Loaded, useGet } from "../ui/load";
import { Badge, Card, Empty, Table } from "../ui/parts";

export function Ports({ box }: { box: Sandbox }): JSX.Element {
  const path = route`/sandboxes/${box.name}/ports`;
  const ports = useGet<Port[]>(path, {
    everyMs: 10_000,
    on: (e) => e.sandbox === box.name,
  });
  // A private port's link has a token, which lasts an hour and which only the call that makes it returns.
  const [links, setLinks] = useState<Record<number, string | undefined>>({});

  async function expose(port: number, isPublic: boolean): Promise<void> {
    const { url } = await call<Port>("PUT", `${path}/${port}`, { public: isPublic });
    setLinks((links) => ({ ...links, [port]: url }));
    announceChange();
  }
  async function close(port: number): Promise<void> {
    await call("DELETE", port ? `${path}/${port}` : path);
    setLinks((links) => (port ? { ...links, [port]: undefined } : {}));
    announceChange();
  }
  const ask = (): void =>
    openDialog(
      <Dialog
        title="Expose a port"
        submit="Expose"
        action={(values) => expose(values.number("port") ?? 0, values.checked("public"))}
      >
        <Field label="Port in the sandbox" name="port" type="number" required />
        <Check name="public">Let anyone who reaches its address in, without a token</Check>
      </Dialog>,
    );
  const action = ["running", "paused"].includes(box.state) && (
    <Button icon="plus" onClick={ask}>
      Expose a port
    </Button>
  );
  return (
    <Card title="Ports" actions={action}>
      <Loaded from={ports}>
        {(ports) =>
          ports.length === 0 ? (
            <Empty icon="link" title="No port is exposed" command={`snapd expose ${box.name} 8000`} />
          ) : (
            <Table columns={["Port", "Address", "Access?", ""]}>
              {ports.map(({ guest_port: port, url, public: isPublic }) => {
                const link = port > 0 && (isPublic ? url : links[port]);
                return (
                  <tr key={port}>
                    <td class="unbroken">{port || "All"}</td>
                    <td>
                      {link ? (
                        <a href={link} target="_blank" rel="noreferrer">
                          {url}
                        </a>
                      ) : (
                        url
                      )}
                      {link && !isPublic && <small>The link works for an hour.</small>}
                    </td>
                    <td class="wide">
                      <Badge tone={isPublic ? "warn" : "plain"}>{isPublic ? "public" : "needs a token"}</Badge>
                    </td>
                    <td class="buttons">
                      {port > 0 && !isPublic && <Button onClick={() => expose(port, false)}>New link</Button>}
                      <Button onClick={() => close(port)}>{port ? "Close" : "Close all"}</Button>
                    </td>
                  </tr>
                );
              })}
            </Table>
          )
        }
      </Loaded>
    </Card>
  );
}
