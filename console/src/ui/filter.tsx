import type { JSX } from "preact";
import { hereWith, navigate, usePlace } from "./router";

/** Puts a list's filter into the URL, and goes back to the first page. */
export function setFilter(name: string, value: string): void {
  navigate(hereWith({ [name]: value, page: "" }), { replace: true });
}

/** Edits the URL's parameter `q`. */
export function FilterInput({ placeholder }: { placeholder: string }): JSX.Element {
  const text = usePlace().query.get("q") ?? "";
  return (
    <input
      type="search"
      aria-label="Filter"
      placeholder={placeholder}
      value={text}
      onInput={(event) => setFilter("q", event.currentTarget.value)}
    />
  );
}
