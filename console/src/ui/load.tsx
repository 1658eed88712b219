import type { ComponentChildren, JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { connection, events } from "../api/events";
import { get, hasCode } from "../api/http";
import type { SandboxEvent } from "../api/types";
import { useStore } from "../store";
import { wait } from "../wait";
import { Failure, Loading } from "./parts";

/** After a failed refresh it has both the last value and the error. */
export interface Load<T> {
  value?: T;
  error?: Error;
  retry: () => void;
}

/** When to load a value again. That also happens after a gap in the events. */
interface Refresh {
  everyMs?: number;
  /** Says whether an event outdates the value. If this or `everyMs` is set, so does any change from this page. */
  on?: (event: Partial<SandboxEvent>) => boolean;
  /** The value is outdated whenever this changes. Unlike with a new key, it is shown until the next is there. */
  version?: unknown;
}

/** The delay between two loads of one value. It doubles for as long as events keep coming. */
const [LEAST_DELAY_MS, MOST_DELAY_MS] = [250, 4000];

/** Loads a value, and keeps it fresh. `key` must change whenever `load` would fetch something else. */
export function useLoad<T>(key: string, load: (signal: AbortSignal) => Promise<T>, refresh: Refresh = {}): Load<T> {
  const [result, setResult] = useState<{ key: string; value?: T; error?: Error }>();
  const latest = useRef({ load, refresh });
  latest.current = { load, refresh };
  const outdated = useRef(new AbortController());
  const connecting = useStore(connection) === "connecting";

  useEffect(() => outdated.current.abort(), [refresh.version]);
  useEffect(() => {
    if (connecting) return;
    const ended = new AbortController();
    const unsubscribe = events.subscribe((event) => {
      const { on, everyMs } = latest.current.refresh;
      const ownChange = event.type === "changed" && (on || everyMs);
      if (event.type === "missed" || ownChange || on?.(event)) outdated.current.abort();
    });
    (async () => {
      let value: T | undefined;
      for (let delay = LEAST_DELAY_MS; !ended.signal.aborted; ) {
        outdated.current = new AbortController();
        let error: Error | undefined;
        try {
          value = await latest.current.load(ended.signal);
        } catch (thrown) {
          error = thrown as Error;
          if (hasCode(error, "not_found") || hasCode(error, "file_not_found")) value = undefined;
        }
        if (!ended.signal.aborted) setResult({ key, value, error });
        await wait(delay, ended.signal);
        delay = outdated.current.signal.aborted ? Math.min(2 * delay, MOST_DELAY_MS) : LEAST_DELAY_MS;
        await wait(latest.current.refresh.everyMs ?? 2 ** 30, AbortSignal.any([ended.signal, outdated.current.signal]));
      }
    })();
    return () => {
      ended.abort();
      unsubscribe();
    };
  }, [key, connecting]);

  return { ...(result?.key === key && result), retry: () => outdated.current.abort() };
}

/** `useLoad` for one route of the API. */
export function useGet<T>(path: string, refresh?: Refresh): Load<T> {
  return useLoad(path, (signal) => get<T>(path, {}, signal), refresh);
}

/** Shows a value once it is there, and until then that it is loading or why it failed. */
export function Loaded<T>({
  from,
  children,
}: {
  from: Load<T>;
  children: (value: T) => ComponentChildren;
}): JSX.Element {
  return (
    <>
      {from.error && <Failure error={from.error} retry={from.retry} />}
      {from.value !== undefined ? children(from.value) : !from.error && <Loading />}
    </>
  );
}
