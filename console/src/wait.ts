/** Resolves after a time, and then only once the tab is shown. It resolves at once when the signal ends. */
export function wait(ms: number, signal: AbortSignal): Promise<void> {
  return new Promise((resolve) => {
    const over = new AbortController();
    const finish = (): void => {
      clearTimeout(timer);
      over.abort();
      resolve();
    };
    const finishIfShown = (): void => {
      if (!document.hidden) finish();
    };
    const timer = setTimeout(() => {
      document.addEventListener("visibilitychange", finishIfShown, { signal: over.signal });
      finishIfShown();
    }, ms);
    signal.addEventListener("abort", finish, { signal: over.signal });
    if (signal.aborted) finish();
  });
}
