// The small pieces that every view is made of.
import type { ComponentChildren, JSX } from "preact";
import { useLayoutEffect } from "preact/hooks";
import { ApiError } from "../api/http";
import { Store, useStore } from "../store";
import { formatPairs } from "../text/fields";
import { ago, visible } from "../text/format";
import { Icon, type IconName } from "./icon";
import { Link, recoverFocus } from "./router";

type Parent<Props = object> = Props & { children?: ComponentChildren };

export function PageHeader(
  props: Parent<{ title: string; beside?: JSX.Element; about?: JSX.Element | string }>,
): JSX.Element {
  useLayoutEffect(() => {
    document.title = `${props.title} · snapd`;
    recoverFocus();
  }, [props.title]);
  return (
    <div class="page-header">
      <div>
        <div class="row">
          <h1 tabIndex={-1}>{props.title}</h1>
          {props.beside}
        </div>
        {props.about && <p class="muted">{props.about}</p>}
      </div>
      <div class="row">{props.children}</div>
    </div>
  );
}

/** A tab's title, in lower case, is the last component of its URL. */
export function Tabs({ base, tabs, current }: { base: string; tabs: string[]; current: string }): JSX.Element {
  return (
    <nav class="tabs" aria-label="Views">
      {tabs.map((tab) => (
        <Link key={tab} to={`${base}/${tab.toLowerCase()}`} current={tab.toLowerCase() === current}>
          {tab}
        </Link>
      ))}
    </nav>
  );
}

export function Card(props: Parent<{ title?: ComponentChildren; actions?: ComponentChildren }>): JSX.Element {
  return (
    <section class="card">
      {props.title && (
        <div class="card-header">
          <h2>{props.title}</h2>
          <div class="row">{props.actions}</div>
        </div>
      )}
      {props.children}
    </section>
  );
}

/** A column whose title ends with "?" is left out of a narrow window, and an empty title is that of the buttons. */
export function Table({ columns, children }: Parent<{ columns: string[] }>): JSX.Element {
  return (
    <table class="table">
      <thead>
        <tr>
          {columns.map((title) => (
            <th key={title} class={title.endsWith("?") ? "wide" : undefined}>
              {title.replace("?", "") || <span class="unseen">Actions</span>}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>{children}</tbody>
    </table>
  );
}

export type Tone = "good" | "warn" | "bad" | "info" | "plain";

export function Badge({ tone, children }: Parent<{ tone: Tone }>): JSX.Element {
  return <span class={`badge ${tone}`}>{children}</span>;
}

export function Note({ tone = "info", children }: Parent<{ tone?: Tone }>): JSX.Element {
  return <div class={`note ${tone}`}>{children}</div>;
}

export function Labels({ labels }: { labels?: Record<string, string> }): JSX.Element {
  return (
    <span class="labels">
      {formatPairs(labels).map((label) => (
        <span key={label}>{visible(label)}</span>
      ))}
    </span>
  );
}

const now = new Store(Date.now());
setInterval(() => now.set(Date.now()), 20_000);

export function Time({ at }: { at: string }): JSX.Element {
  return (
    <time dateTime={at} title={new Date(at).toLocaleString()}>
      {ago(at, useStore(now))}
    </time>
  );
}

/** Shows parts of a whole, side by side. The numbers must also stand beside it as text. */
export function Bar({ parts, of }: { parts: [value: number, color: string][]; of: number }): JSX.Element {
  return (
    <span class="bar" aria-hidden="true">
      {parts.map(([value, color], i) => (
        <span key={i} style={{ width: `${(100 * value) / (of || 1)}%`, background: `var(--${color})` }} />
      ))}
    </span>
  );
}

export function Loading(): JSX.Element {
  return (
    <p class="loading" role="status">
      Loading…
    </p>
  );
}

export function Empty(props: Parent<{ icon: IconName; title: string; command?: string }>): JSX.Element {
  return (
    <div class="empty">
      <Icon name={props.icon} />
      <strong>{props.title}</strong>
      {props.children}
      {props.command && <code class="command">{props.command}</code>}
    </div>
  );
}

export function Failure({ error, retry }: { error: Error; retry?: () => void }): JSX.Element {
  const { member, reason } = error instanceof ApiError ? error.problem : { member: "", reason: "" };
  return (
    <div class="note bad" role="alert">
      {reason ? (
        <div>
          <strong>The archive was refused, and nothing has changed.</strong>
          <dl class="facts">
            <dt>Member</dt>
            <dd>{member ? <code>{visible(member)}</code> : "the archive as a whole"}</dd>
            <dt>Reason</dt>
            <dd>{reason}</dd>
          </dl>
        </div>
      ) : (
        <span>{error.message}</span>
      )}
      {retry && (
        <button type="button" onClick={retry}>
          Try again
        </button>
      )}
    </div>
  );
}

export function NotFound(): JSX.Element {
  return (
    <Card>
      <Empty icon="box" title="There is no such page">
        <Link to="/sandboxes">Go to the sandboxes</Link>
      </Empty>
    </Card>
  );
}
