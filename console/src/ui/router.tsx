import type { ComponentChildren, JSX } from "preact";
import { Store, useStore } from "../store";
import { parseQuery, type Query, withQuery } from "../text/query";

const BASE = "/console";

interface Place {
  path: string;
  query: Map<string, string>;
}

function here(): Place {
  return { path: location.pathname.slice(BASE.length), query: parseQuery(location.search) };
}

const place = new Store(here());
addEventListener("popstate", () => place.set(here()));

export function usePlace(): Place {
  return useStore(place);
}

export function navigate(to: string, { replace = false } = {}): void {
  const before = location.pathname;
  history[replace ? "replaceState" : "pushState"](null, "", BASE + to);
  if (location.pathname !== before) scrollTo(0, 0);
  place.set(here());
}

/** Gives the focus to the page's title, if what had it is gone. */
export function recoverFocus(): void {
  if (document.activeElement === document.body) document.querySelector("h1")?.focus({ preventScroll: true });
}

/** The present URL, with some of its parameters changed. */
export function hereWith(changes: Query): string {
  return withQuery(place.value.path, { ...Object.fromEntries(place.value.query), ...changes });
}

interface LinkProps {
  to: string;
  class?: string;
  current?: boolean;
  children: ComponentChildren;
}

export function Link(props: LinkProps): JSX.Element {
  function follow(event: MouseEvent): void {
    if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    navigate(props.to);
  }
  return (
    <a href={BASE + props.to} class={props.class} aria-current={props.current ? "page" : undefined} onClick={follow}>
      {props.children}
    </a>
  );
}
