import type { JSX } from "preact";
import { hereWith, Link, usePlace } from "./router";

/** The page that the URL names, from 1. */
export function usePage(): number {
  return Math.max(1, Number.parseInt(usePlace().query.get("page") ?? "", 10) || 1);
}

export function Pager({ page, more, text }: { page: number; more: boolean; text: string }): JSX.Element | null {
  if (page === 1 && !more) return null;
  return (
    <nav class="pager" aria-label="Pages">
      <span class="muted">{text}</span>
      {page > 1 && (
        <Link class="button" to={hereWith({ page: page - 1 })}>
          Previous
        </Link>
      )}
      {more && (
        <Link class="button" to={hereWith({ page: page + 1 })}>
          Next
        </Link>
      )}
    </nav>
  );
}

/** Returns one page of a list, and the links to the others. */
export function usePaged<T>(all: T[], size: number): [T[], JSX.Element] {
  const page = Math.min(usePage(), Math.ceil(all.length / size) || 1);
  const [first, end] = [(page - 1) * size, Math.min(page * size, all.length)];
  const text = `${(first + 1).toLocaleString("en")}–${end.toLocaleString("en")} of ${all.length.toLocaleString("en")}`;
  return [all.slice(first, end), <Pager key="pager" page={page} more={end < all.length} text={text} />];
}
