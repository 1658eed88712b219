import type { Terminal } from "@xterm/xterm";
import { get, hasCode, ticket } from "../api/http";
import type { Job, JobEvent, Sandbox } from "../api/types";
import { Store } from "../store";
import { route, withQuery } from "../text/query";
import { wait } from "../wait";
import { openScreen } from "./screen";

const RETRY_MS = 3000;
/** A socket cannot be slowed down. When so much waits to be drawn, it is closed, and another goes on from there. */
const MOST_UNDRAWN = 4 << 20;
const MOST_IN_A_MESSAGE = 64 << 10;

export interface Status {
  is: "connecting" | "connected" | "ended";
  why?: string;
}

/** Joins a screen to a job's terminal, over as many sockets as that takes. */
export class Attachment {
  readonly status = new Store<Status>({ is: "connecting" });
  readonly #closed = new AbortController();
  readonly #screen: Terminal;
  #socket?: WebSocket;
  /** Positions in the job's output. */
  #received = 0;
  #drawn = 0;
  /** Bytes that the screen has been given, and has yet to draw. */
  #undrawn = 0;
  /** Up to here the output is old. The screen must not answer its questions, such as where the cursor is. */
  #replayed?: number;

  constructor(
    element: HTMLElement,
    readonly sandbox: string,
    readonly jobID: string,
  ) {
    this.#screen = openScreen(element, this.#closed.signal);
    this.#screen.onData((keys) => this.#type(new TextEncoder().encode(keys)));
    this.#screen.onBinary((keys) => this.#type(Uint8Array.from(keys, (c) => c.charCodeAt(0))));
    this.#screen.onResize(() => this.#sendSize());
    this.#screen.focus();
  }

  close(): void {
    this.#closed.abort();
  }

  /** Stays attached until the job ends, or the function that it returns is called. */
  attach(): () => void {
    const detached = new AbortController();
    this.#keepAttached(AbortSignal.any([detached.signal, this.#closed.signal]));
    return () => detached.abort();
  }

  async #keepAttached(signal: AbortSignal): Promise<void> {
    while (!signal.aborted && this.status.value.is !== "ended") {
      try {
        await this.#connect(signal);
      } catch (error) {
        const is = hasCode(error, "not_found") ? "ended" : "connecting";
        if (!signal.aborted) this.status.set({ is, why: (error as Error).message });
      }
      await wait(RETRY_MS, signal);
      while (!signal.aborted && this.#undrawn > 0) await wait(100, signal);
    }
  }

  /** Resolves when the socket has closed. */
  async #connect(signal: AbortSignal): Promise<void> {
    const base = route`/sandboxes/${this.sandbox}`;
    const jobPath = base + route`/jobs/${this.jobID}`;
    const job = await get<Job>(jobPath, {}, signal); // a socket's handshake would fail without saying why
    if (!job.terminal) return this.status.set({ is: "ended", why: "This job has no terminal." });
    // The page may not know of a pause yet, above all if it was hidden, and to attach could wake the sandbox.
    if ((await get<Sandbox>(base, {}, signal)).state !== "running") return;
    if (job.stdout_bytes < this.#received) {
      this.#screen.reset(); // the sandbox was rolled back
      [this.#received, this.#drawn, this.#replayed] = [0, 0, undefined];
    }
    this.#replayed ??= job.stdout_bytes;
    const url = await ticket(withQuery(`${jobPath}/terminal`, { offset: this.#received }));
    signal.throwIfAborted();
    const socket = new WebSocket(new URL(url, location.origin.replace("http", "ws")));
    this.#socket = socket;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.status.set({ is: "connected" });
      if (!job.done) this.#sendSize();
    };
    socket.onmessage = ({ data }) =>
      typeof data === "string" ? this.#note(JSON.parse(data)) : this.#draw(new Uint8Array(data));
    await new Promise((resolve) => {
      socket.onclose = resolve;
      signal.onabort = resolve;
    });
    socket.close();
    if (this.status.value.is === "connected") this.status.set({ is: "connecting" });
  }

  #note({ job, offset, error }: JobEvent): void {
    if (offset) this.#received = offset;
    if (job?.done) this.status.set({ is: "ended", why: `It ended with the exit status ${job.exit_code}.` });
    if (error) this.status.set({ is: "connecting", why: error.message });
  }

  #draw(output: Uint8Array): void {
    this.#received += output.length;
    this.#undrawn += output.length;
    const end = this.#received;
    this.#screen.write(output, () => {
      this.#drawn = end;
      this.#undrawn -= output.length;
    });
    if (this.#undrawn > MOST_UNDRAWN) this.#socket?.close();
  }

  #type(keys: Uint8Array<ArrayBuffer>): void {
    if (this.#drawn < (this.#replayed ?? 0)) return;
    for (let at = 0; at < keys.length; at += MOST_IN_A_MESSAGE) this.#send(keys.subarray(at, at + MOST_IN_A_MESSAGE));
  }

  #sendSize(): void {
    this.#send(JSON.stringify({ resize: { rows: this.#screen.rows, cols: this.#screen.cols } }));
  }

  #send(message: string | Uint8Array<ArrayBuffer>): void {
    if (this.#socket?.readyState === WebSocket.OPEN) this.#socket.send(message);
  }
}
