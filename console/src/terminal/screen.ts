import { FitAddon } from "@xterm/addon-fit";
import { Terminal } from "@xterm/xterm";
import "./styles";

/** Fills an element with a terminal until `closed` ends. */
export function openScreen(element: HTMLElement, closed: AbortSignal): Terminal {
  const style = getComputedStyle(element);
  const terminal = new Terminal({
    fontFamily: style.fontFamily,
    fontSize: 13,
    lineHeight: 1.2,
    minimumContrastRatio: 4.5,
    scrollback: 10_000,
    theme: { background: style.backgroundColor, foreground: style.color },
    linkHandler: { activate: () => {} }, // links do nothing, since a guest chooses their targets
  });
  const fit = new FitAddon();
  terminal.loadAddon(fit);
  terminal.open(element);
  fit.fit();
  // The terminal takes Tab, so a keyboard needs another way out.
  terminal.attachCustomKeyEventHandler((event) => {
    if (event.key !== "Escape" || !event.shiftKey) return true;
    if (event.type === "keyup") document.querySelector<HTMLElement>(".tabs [aria-current]")?.focus();
    return false;
  });
  const resizes = new ResizeObserver(() => requestAnimationFrame(() => closed.aborted || fit.fit()));
  resizes.observe(element);
  closed.addEventListener("abort", () => {
    resizes.disconnect();
    terminal.dispose();
  });
  return terminal;
}
