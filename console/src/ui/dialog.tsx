import { type JSX, render } from "preact";
import { useLayoutEffect, useRef } from "preact/hooks";
import { Form, type FormProps, type Values } from "./form";
import { recoverFocus } from "./router";

/** Shows a `Dialog` until it closes. It is not part of a view, so that it outlives the row that opened it. */
export function openDialog(dialog: JSX.Element): void {
  const host = document.body.appendChild(document.createElement("div"));
  const remove = (): void => {
    render(null, host);
    host.remove();
    recoverFocus();
  };
  host.addEventListener("close", remove, { capture: true });
  render(dialog, host);
}

/** A modal form, which closes once its action has succeeded. Closing it earlier does not stop the action. */
export function Dialog({ title, action, ...form }: FormProps & { title: string }): JSX.Element {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => dialog.current?.showModal(), []);
  const close = (): void => dialog.current?.close();
  const cancel = (busy: boolean): JSX.Element => (
    <button type="button" onClick={close}>
      {busy ? "Close" : "Cancel"}
    </button>
  );
  return (
    <dialog ref={dialog} aria-label={title}>
      <h2>{title}</h2>
      <Form {...form} cancel={cancel} action={(values: Values) => action(values).then(close)} />
    </dialog>
  );
}

/** Says what an action would lose, and what it would keep. */
export function Stakes({ lost, kept }: { lost: (string | false)[]; kept: (string | false)[] }): JSX.Element {
  const list = (items: (string | false)[]): JSX.Element => (
    <ul>{items.some(Boolean) ? items.map((item) => item && <li key={item}>{item}</li>) : <li>Nothing</li>}</ul>
  );
  return (
    <dl class="stakes">
      <dt class="bad">Lost</dt>
      <dd>{list(lost)}</dd>
      <dt class="good">Kept</dt>
      <dd>{list(kept)}</dd>
    </dl>
  );
}
