import type { ComponentChildren, JSX } from "preact";
import { useId, useState } from "preact/hooks";
import { Icon, type IconName } from "./icon";
import { Failure } from "./parts";
import { navigate } from "./router";
import { tell } from "./toast";

interface ButtonProps {
  icon?: IconName;
  class?: string;
  /** Its name for screen readers, where the text does not say enough. */
  label?: string;
  /** While its promise is pending the button is busy, and a failure is shown. */
  onClick: () => unknown;
  children?: ComponentChildren;
}

export function Button(props: ButtonProps): JSX.Element {
  const [busy, setBusy] = useState(false);
  async function click(): Promise<void> {
    if (busy) return;
    setBusy(true);
    try {
      await props.onClick();
    } catch (error) {
      tell((error as Error).message, "bad");
    }
    setBusy(false);
  }
  const title = props.children ? undefined : props.label;
  return (
    <button
      type="button"
      class={props.class}
      aria-label={props.label}
      title={title}
      aria-disabled={busy}
      onClick={click}
    >
      {props.icon && <Icon name={props.icon} />}
      {props.children}
    </button>
  );
}

/** What a form's fields held when it was sent, by their names. */
export class Values {
  readonly data: FormData;

  constructor(readonly form: HTMLFormElement) {
    this.data = new FormData(form);
  }

  /** Goes to the result of the form's action, unless the user has closed the form and moved on. */
  leadTo(path: string): void {
    if (this.form.isConnected) navigate(path);
  }

  text(name: string): string {
    return String(this.data.get(name) ?? "").trim();
  }

  /** It is undefined for an empty field. */
  number(name: string): number | undefined {
    return this.text(name) ? Number(this.text(name)) : undefined;
  }

  checked(name: string): boolean {
    return this.data.has(name);
  }
}

export interface FormProps {
  submit: string;
  danger?: boolean;
  action: (values: Values) => Promise<unknown>;
  cancel?: (busy: boolean) => JSX.Element;
  children?: ComponentChildren;
}

/** A form that keeps its fields, and says why, if its action fails. */
export function Form(props: FormProps): JSX.Element {
  const [{ busy, error }, setState] = useState<{ busy?: boolean; error?: Error }>({});
  async function submit(event: SubmitEvent): Promise<void> {
    event.preventDefault();
    if (busy) return;
    const form = event.currentTarget as HTMLFormElement;
    setState({ busy: true });
    try {
      await props.action(new Values(form));
      setState({});
    } catch (thrown) {
      setState({ error: thrown as Error });
      if (!form.isConnected) tell((thrown as Error).message, "bad");
    }
  }
  return (
    <form class="form" onSubmit={submit}>
      {props.children}
      {error && <Failure error={error} />}
      <div class="form-buttons">
        {props.cancel?.(Boolean(busy))}
        <button type="submit" class={props.danger ? "danger" : "primary"} aria-disabled={Boolean(busy)}>
          {props.submit}
        </button>
      </div>
    </form>
  );
}

interface FieldProps {
  label: string;
  name: string;
  hint?: string;
  initial?: string | number;
  placeholder?: string;
  required?: boolean;
  type?: "text" | "number" | "password" | "file" | "lines";
  suggestions?: string[];
}

export function Field({ label, hint, initial, type = "text", suggestions, ...rest }: FieldProps): JSX.Element {
  const id = useId();
  const defaultValue = initial === undefined ? undefined : String(initial);
  const common = { ...rest, id, defaultValue, spellcheck: false, "aria-describedby": hint && `${id}-hint` };
  const numeric = type === "number" && { min: 0, step: "any" };
  return (
    <div class="field">
      <label for={id}>{label}</label>
      {type === "lines" ? (
        <textarea rows={3} {...common} />
      ) : (
        <input
          {...{ type: type as "text", list: suggestions && `${id}-list` }}
          autocomplete="off"
          {...numeric}
          {...common}
        />
      )}
      {suggestions && (
        <datalist id={`${id}-list`}>
          {suggestions.map((value) => (
            <option key={value} value={value} />
          ))}
        </datalist>
      )}
      {hint && <small id={`${id}-hint`}>{hint}</small>}
    </div>
  );
}

export function Check(props: { name: string; initial?: boolean; children: ComponentChildren }): JSX.Element {
  return (
    <label class="check">
      <input type="checkbox" name={props.name} defaultChecked={props.initial} />
      <span>{props.children}</span>
    </label>
  );
}

interface ChoiceProps {
  label: string;
  name?: string;
  value: string;
  options: [value: string, text: string][];
  onChange: (value: string) => void;
}

export function Choice({ label, name, value, options, onChange }: ChoiceProps): JSX.Element {
  const id = useId();
  return (
    <div class="field">
      <label for={id}>{label}</label>
      <select id={id} name={name} value={value} onChange={(event) => onChange(event.currentTarget.value)}>
        {options.map(([value, text]) => (
          <option key={value} value={value}>
            {text}
          </option>
        ))}
      </select>
    </div>
  );
}
