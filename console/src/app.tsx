import type { JSX } from "preact";
import { useEffect } from "preact/hooks";
import { connection, followEvents } from "./api/events";
import { session, signIn, signOut } from "./api/session";
import type { Session } from "./api/types";
import { SandboxList } from "./sandboxes/list";
import { SandboxPage } from "./sandboxes/page";
import { useStore } from "./store";
import { Button, Field, Form } from "./ui/form";
import { Loading, Note, NotFound } from "./ui/parts";
import { Link, usePlace } from "./ui/router";
import { toggleTheme } from "./ui/theme";
import { Toasts } from "./ui/toast";
import { WorkspaceList } from "./workspaces/list";
import { WorkspacePage } from "./workspaces/page";
import { Storage } from "./workspaces/storage";

const SECTIONS = ["Sandboxes", "Workspaces", "Storage"];

export function App(): JSX.Element {
  const { user, signedOut } = useStore(session);
  if (user) return <Shell user={user} />;
  return <main class="sign-in">{signedOut ? <SignIn why={signedOut.why} /> : <Loading />}</main>;
}

function Logo(): JSX.Element {
  return <img src="/console/icon.svg" alt="" width={24} height={24} />;
}

function SignIn({ why }: { why?: string }): JSX.Element {
  return (
    <div class="card">
      <h1 class="brand">
        <Logo /> Sign in to snapd
      </h1>
      {why && <Note tone="warn">{why}</Note>}
      <p class="muted">The quickest way is this command, which opens the console signed in:</p>
      <code class="command">snapd console</code>
      <Form submit="Sign in" action={(values) => signIn({ key: values.text("key") || undefined })}>
        <Field
          label="API key"
          name="key"
          type="password"
          hint="The browser does not keep it. Leave it empty if the daemon has no keys."
        />
      </Form>
    </div>
  );
}

function Shell({ user }: { user: Session }): JSX.Element {
  useEffect(() => {
    const ended = new AbortController();
    followEvents(ended.signal);
    return () => ended.abort();
  }, []);
  const [section = "sandboxes", name, tab, item] = usePlace().path.split("/").filter(Boolean);
  return (
    <>
      <header class="top">
        <Link class="brand" to="/sandboxes">
          <Logo /> snapd
        </Link>
        <nav aria-label="Sections">
          {SECTIONS.map((title) => (
            <Link key={title} to={`/${title.toLowerCase()}`} current={title.toLowerCase() === section}>
              {title}
            </Link>
          ))}
        </nav>
        <div class="row">
          <span class="muted wide" title={`Signed in as ${user.name}`}>
            Namespace {user.namespace}
          </span>
          <Button class="quiet" icon="theme" label="Switch between light and dark" onClick={toggleTheme} />
          <Button class="quiet" onClick={signOut}>
            Sign out
          </Button>
        </div>
      </header>
      <main class="page">
        {useStore(connection) === "broken" && (
          <Note tone="warn">
            The connection to the daemon is broken, so this page may be out of date. Reconnecting…
          </Note>
        )}
        <View section={section} name={name} tab={tab} item={item} />
        <Toasts />
      </main>
    </>
  );
}

/** Chooses a view by the components of the URL. No name has a character that would be escaped there. */
function View({ section, name, tab, item }: Record<string, string | undefined>): JSX.Element {
  switch (section) {
    case "sandboxes":
      return name ? <SandboxPage key={name} name={name} tab={tab ?? "overview"} item={item} /> : <SandboxList />;
    case "workspaces":
      return name ? <WorkspacePage key={name} name={name} tab={tab ?? "history"} /> : <WorkspaceList />;
    case "storage":
      return <Storage />;
    default:
      return <NotFound />;
  }
}
