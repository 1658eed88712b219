import type { JSX } from "preact";
import { Store, useStore } from "../store";
import { Icon } from "./icon";
import type { Tone } from "./parts";

const SHOWN_MS = 8000;
const MOST_SHOWN = 8;

const toasts = new Store<{ id: number; text: string; tone: Tone }[]>([]);
let lastID = 0;

function dismiss(id: number): void {
  toasts.set(toasts.value.filter((toast) => toast.id !== id));
}

/** Good news goes away by itself, or with the next message. All else stays until it is dismissed. */
export function tell(text: string, tone: Tone = "good"): void {
  const id = ++lastID;
  const staying = toasts.value.filter((toast) => toast.tone !== "good" && toast.text !== text);
  toasts.set([...staying, { id, text, tone }].slice(-MOST_SHOWN));
  if (tone === "good") setTimeout(dismiss, SHOWN_MS, id);
}

export function Toasts(): JSX.Element {
  return (
    <div class="toasts" role="status">
      {useStore(toasts).map(({ id, text, tone }) => (
        <div key={id} class={`note ${tone}`}>
          <span>{text}</span>
          <button type="button" class="quiet" aria-label="Dismiss" onClick={() => dismiss(id)}>
            <Icon name="close" />
          </button>
        </div>
      ))}
    </div>
  );
}
