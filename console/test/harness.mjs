// Drives Chromium, and the daemon that TestTheConsoleInABrowser has started.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { promisify } from "node:util";
import axe from "axe-core";
import { chromium } from "playwright-core";

const { SNAPD, SNAPD_URL, KEYLESS_URL, CHROMIUM, SCREENSHOTS } = process.env;
/** Bounds every wait. It is far above what a busy machine needs. */
const PATIENCE_MS = 180_000;
const [WIDE, NARROW] = [
  { width: 1280, height: 800 },
  { width: 390, height: 800 },
];

export const browser = await chromium.launch({
  executablePath: CHROMIUM,
  timeout: PATIENCE_MS,
  args: [
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
  ],
});
export const context = await browser.newContext({ viewport: WIDE, reducedMotion: "reduce" });
context.setDefaultTimeout(PATIENCE_MS);
export const page = await context.newPage();

const log = [];
page.on("console", (message) => message.type() === "error" && log.push(`${message.text()} ${message.location().url}`));
page.on("pageerror", (error) => log.push(error.stack));
page.on("dialog", (dialog) => {
  log.push(`a script has opened a dialog: ${dialog.message()}`);
  dialog.dismiss();
});
page.on("request", (request) => {
  if (![SNAPD_URL, KEYLESS_URL].includes(new URL(request.url()).origin)) log.push(`it loads ${request.url()}`);
});

const excused = [];

/**
 * Chromium logs every reply with an error status. This allows those with some statuses from some routes. It holds for
 * the rest of the visit, since a line can come after its step has ended. Both arguments are regular expressions.
 */
export function excuse(statuses, routes) {
  const reply = `Failed to load resource: the server responded with a status of (${statuses}) .*/v1(${routes})(\\?|$)`;
  const handshake = `WebSocket connection to '.*/v1(${routes})\\?.*response code: (${statuses})`;
  excused.push(new RegExp(`^(${reply}|${handshake})`));
}

export function checkLog() {
  const errors = log.splice(0).filter((line) => !excused.some((pattern) => pattern.test(line)));
  assert.deepEqual(errors, [], "the browser's log");
}

export async function snapd(...args) {
  return (await promisify(execFile)(SNAPD, args, { timeout: PATIENCE_MS })).stdout;
}

export function sh(sandbox, script) {
  return snapd("exec", sandbox, "-c", script);
}

/** Waits for a function to hold in the page. Playwright's default would have Chromium draw 60 frames a second. */
export function until(holds, argument) {
  return page.waitForFunction(holds, argument, { polling: 100 });
}

export function see(text, scope = page) {
  return scope.getByText(text).filter({ visible: true }).first().waitFor();
}

/** Uses the keyboard, since a live page can move an element from under the mouse, and a message can cover it. */
export function press(role, name, scope = page) {
  return scope.getByRole(role, { name, exact: true, disabled: false }).first().press("Enter");
}

export const dialog = page.getByRole("dialog");

export async function fill(fields, scope = dialog) {
  for (const [label, value] of Object.entries(fields)) await scope.getByLabel(label, { exact: true }).fill(value);
}

/** Submits the open dialog, and fails with its error if it shows one. */
export async function confirm(button) {
  await press("button", button, dialog);
  await until(() => !document.querySelector("dialog[open]") || document.querySelector("dialog [role=alert]"));
  assert.deepEqual(await dialog.getByRole("alert").allTextContents(), []);
}

async function runAxe(runOnly) {
  if (!(await page.evaluate("Boolean(window.axe)"))) await page.evaluate(axe.source);
  const { violations } = await page.evaluate(
    (runOnly) => axe.run({ runOnly, preload: false, resultTypes: ["violations"] }),
    runOnly,
  );
  return violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}

/** A redraw in the middle of a run can mislead axe. What is really wrong is still there in the next. */
async function seriousFindings(runOnly) {
  for (let tries = 1; ; tries++) {
    const findings = await runAxe(runOnly).catch((error) => [error.message]);
    if (findings.length === 0 || tries === 4) return findings;
  }
}

/** Checks the present view with axe in both themes, and that it fits a narrow window. */
export async function inspect(view) {
  const picture = (variant) => SCREENSHOTS && page.screenshot({ path: `${SCREENSHOTS}/${view}-${variant}.png` });
  await until(() => !document.querySelector(".loading"));
  await page.locator(".toasts button").evaluateAll((buttons) => buttons.map((dismiss) => dismiss.click()));
  await picture("light");
  assert.deepEqual(await seriousFindings(), [], view);
  await page.emulateMedia({ colorScheme: "dark" });
  await picture("dark");
  assert.deepEqual(await seriousFindings(["color-contrast"]), [], `${view}, dark`);
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize(NARROW);
  await until((width) => innerWidth === width && document.documentElement.scrollWidth <= width, NARROW.width);
  await picture("narrow");
  await page.setViewportSize(WIDE);
}
