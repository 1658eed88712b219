// Drives Chromium, and the daemon that TestTheConsoleInABrowser has started.
import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { setTimeout as sleep } from "node:timers/promises";
import { promisify } from "node:util";
import axe from "axe-core";
import { chromium } from "playwright-core";

const { SNAPD, CHROMIUM, SCREENSHOTS } = process.env;
/** Bounds every wait. It is far above what a busy machine needs. */
const PATIENCE_MS = 180_000;
const [WIDE, NARROW] = [
  { width: 1280, height: 800 },
  { width: 390, height: 800 },
];

export const browser = await chromium.launch({
  executablePath: CHROMIUM,
  timeout: PATIENCE_MS,
  args: ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
});
export const context = await browser.newContext({ viewport: WIDE, reducedMotion: "reduce" });
context.setDefaultTimeout(PATIENCE_MS);
export const page = await context.newPage();

let log = [];
page.on("console", (message) => message.type() === "error" && log.push(`${message.text()} ${message.location().url}`));
page.on("pageerror", (error) => log.push(error.stack));
page.on("dialog", (dialog) => {
  log.push(`a script has opened a dialog: ${dialog.message()}`);
  dialog.dismiss();
});
page.on("request", (request) => {
  const own = new URL(page.url()).origin;
  if (!request.isNavigationRequest() && new URL(request.url()).origin !== own) log.push(`it loads ${request.url()}`);
});

/** Chromium logs every reply with an error status. This takes those of one status out of the log, where a step means to get them. */
export function excuse(status) {
  log = log.filter(
    (line) => !line.startsWith(`Failed to load resource: the server responded with a status of ${status} `),
  );
}

export function checkLog() {
  assert.deepEqual(log.splice(0), [], "the browser's log");
}

export async function snapd(...args) {
  return (await promisify(execFile)(SNAPD, args, { timeout: PATIENCE_MS })).stdout;
}

export function sh(sandbox, script) {
  return snapd("exec", sandbox, "-c", script);
}

export async function eventually(what, holds) {
  for (const deadline = Date.now() + PATIENCE_MS; !(await holds()); await sleep(200)) {
    assert.ok(Date.now() < deadline, `gave up waiting: ${what}`);
  }
}

export function see(text, scope = page) {
  return scope.getByText(text).filter({ visible: true }).first().waitFor();
}

export function click(role, name, scope = page) {
  return scope.getByRole(role, { name, exact: true }).first().click();
}

export const dialog = page.getByRole("dialog");

export async function fill(fields, scope = dialog) {
  for (const [label, value] of Object.entries(fields)) await scope.getByLabel(label, { exact: true }).fill(value);
}

/** Submits the open dialog, and fails with its error if it shows one. */
export async function confirm(button) {
  await click("button", button, dialog);
  await page.waitForFunction(
    () => !document.querySelector("dialog[open]") || document.querySelector("dialog [role=alert]"),
  );
  assert.deepEqual(await dialog.getByRole("alert").allTextContents(), []);
}

async function seriousFindings(runOnly) {
  if (!(await page.evaluate("Boolean(window.axe)"))) await page.evaluate(axe.source);
  const { violations } = await page.evaluate(
    (runOnly) => axe.run({ runOnly, preload: false, resultTypes: ["violations"] }),
    runOnly,
  );
  return violations
    .filter(({ impact }) => impact === "serious" || impact === "critical")
    .flatMap(({ id, nodes }) => nodes.map((node) => `${id}: ${node.html} ${node.failureSummary}`));
}

/** Checks the present view with axe in both themes, and that it fits a narrow window. */
export async function inspect(view) {
  const picture = (variant) => SCREENSHOTS && page.screenshot({ path: `${SCREENSHOTS}/${view}-${variant}.png` });
  await page.waitForFunction(() => !document.querySelector(".loading"));
  await picture("light");
  assert.deepEqual(await seriousFindings(), [], view);
  await page.emulateMedia({ colorScheme: "dark" });
  await picture("dark");
  assert.deepEqual(await seriousFindings(["color-contrast"]), [], `${view}, dark`);
  await page.emulateMedia({ colorScheme: "light" });
  await page.setViewportSize(NARROW);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), `${view} is too wide`);
  await picture("narrow");
  await page.setViewportSize(WIDE);
}
