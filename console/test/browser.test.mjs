// Goes through every view, as one user's visit. Each step builds on those before it.
// `go test ./test/e2e/snapd -run TestTheConsoleInABrowser` runs it.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtempSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, test } from "node:test";
import {
  browser,
  checkLog,
  click,
  confirm,
  context,
  dialog,
  eventually,
  excuse,
  fill,
  inspect,
  page,
  see,
  sh,
  snapd,
} from "./harness.mjs";

const { SNAPD_URL, SNAPD_API_KEY, KEYLESS_URL } = process.env;
const MARKUP = "<img src=x onerror=alert(1)>";
const SVG = '<svg xmlns="http://www.w3.org/2000/svg" onload="alert(1)"/>';
const SERVER = `import json
from http.server import BaseHTTPRequestHandler, HTTPServer

PORT = 8000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.dumps({"ok": True})
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("", PORT), Handler).serve_forever()
`;

const scratch = mkdtempSync(`${tmpdir()}/console-`);
after(() => browser.close());

let failed = false;
function step(name, run) {
  test(name, async () => {
    assert.ok(!failed, "an earlier step has failed");
    try {
      await run();
      checkLog();
    } catch (error) {
      failed = true;
      console.log(page.url(), await page.locator("body").innerText());
      throw error;
    }
  });
}

const tab = (name) => click("link", name, page.getByRole("navigation", { name: "Views" }));
const section = (name) => click("link", name, page.getByRole("navigation", { name: "Sections" }));
const state = (name) => see(new RegExp(`^${name}$`), page.locator(".page-header"));
const moment = (title) => page.locator(".moment", { has: page.locator(".title").getByText(title, { exact: true }) });
const row = (name) => page.getByRole("row").filter({ has: page.getByRole("link", { name, exact: true }) });
const status = async (name) => JSON.parse(await snapd("status", name, "--json"));
const health = async (url) =>
  (await fetch(`${url}/v1/health`, { headers: { Authorization: `Bearer ${SNAPD_API_KEY}` } })).json();

async function put(sandbox, path, content) {
  writeFileSync(`${scratch}/file`, content);
  await snapd("cp", `${scratch}/file`, `${sandbox}:${path}`);
}

async function downloaded(button) {
  const [download] = await Promise.all([page.waitForEvent("download"), click("button", button)]);
  return { name: download.suggestedFilename(), path: await download.path() };
}

step("a key signs in, and the browser does not keep it", async () => {
  await page.goto(`${SNAPD_URL}/console/workspaces`);
  await fill({ "API key": "wrong" }, page);
  await inspect("sign-in");
  await page.keyboard.press("Enter");
  await page.getByRole("alert").waitFor();
  excuse(401);
  await fill({ "API key": SNAPD_API_KEY }, page);
  await click("button", "Sign in");
  await see("No workspaces yet");
  const stored = await context.storageState();
  assert.deepEqual(
    stored.cookies.map((cookie) => cookie.httpOnly),
    [true],
  );
  assert.ok(!JSON.stringify([stored, page.url()]).includes(SNAPD_API_KEY));
  await click("button", "Sign out");
  await see("Sign in to snapd");
  assert.deepEqual(await context.cookies(), []);
});

step("the link of `snapd console` signs in, and an empty console shows the first command", async () => {
  const link = (await snapd("console", "--print")).trim();
  await page.goto(link);
  await see("snapd create box");
  assert.equal(page.url(), `${SNAPD_URL}/console/`);
  await inspect("empty");
});

step("a sandbox is made from an image, and its use is plotted", async () => {
  await click("button", "New sandbox");
  await dialog.getByText("More settings").click();
  await fill({ Name: "api", Image: "busybox:host", "Memory in MiB": "256", Labels: "team" });
  await inspect("create");
  await click("button", "Create", dialog);
  await see("Labels, line 1: write NAME=VALUE");
  await fill({ Labels: `team=search\nnote=${MARKUP}` });
  await confirm("Create");
  await state("running");
  await see(`note=${MARKUP}`);
  await page.waitForFunction(() => document.querySelector(".plot .line")?.getAttribute("d").split("L").length > 2);
  await inspect("overview");
});

step("a job shows its output and the files that it changed, with markup as text", async () => {
  await put("api", "app/server.py", SERVER);
  await put("api", "README.md", "# api\n");
  await snapd("snapshot", "api", "first-draft");
  await tab("Jobs");
  await click("button", "Run a command");
  await fill({
    Command: `echo '${MARKUP}' | tee '${MARKUP}'; echo '${SVG}' >logo.svg; echo raw >"$(printf 'caf\\351')"`,
  });
  await confirm("Run");
  await see(MARKUP, page.locator(".output"));
  await see(MARKUP, page.locator(".change summary"));
  await see(SVG, page.locator(".patch .added"));
  await see(/^raw$/, page.locator(".change", { hasText: "caf\\xe9" }));
  await inspect("jobs");
});

step("files are previewed as text or pictures, and downloaded", async () => {
  await put("api", "dot.png", await page.screenshot({ clip: { x: 0, y: 0, width: 120, height: 50 } }));
  await tab("Files");
  await see("dot.png");
  await inspect("files");
  await click("link", "logo.svg");
  await see(SVG, page.locator("pre"));
  await inspect("preview");
  const { name, path } = await downloaded("Download");
  assert.deepEqual([name, readFileSync(path, "utf8")], ["logo.svg", `${SVG}\n`]);
  for (const [file, text] of [
    [MARKUP, MARKUP],
    ["caf\\xe9", "raw"],
  ]) {
    await page.goBack();
    await click("link", file);
    await see(text, page.locator("pre"));
  }
  await page.goBack();
  await click("link", "dot.png");
  await page.waitForFunction(() => document.querySelector("img.picture")?.naturalWidth === 120);
  await page.getByLabel("As of").selectOption("first-draft");
  await page.getByRole("alert").waitFor(); // it was not there yet
  await click("link", "api");
  await see("README.md");
  assert.equal(await page.getByText("logo.svg").filter({ visible: true }).count(), 0);
  excuse(404);
});

step("a job is undone", async () => {
  await tab("Jobs");
  await click("button", "Undo");
  await confirm("Restore");
  await page.goto(`${SNAPD_URL}/console/sandboxes/api/files`);
  await see("README.md");
  assert.equal(await page.getByRole("row").count(), 3);
});

let terminal;
step("a terminal survives a reload and a pause", async () => {
  const screen = page.locator(".xterm-rows");
  async function type(command, output) {
    await see(/^connected$/);
    await screen.click({ force: true });
    await page.keyboard.insertText(command);
    await page.keyboard.press("Enter");
    await see(output, screen);
  }
  await tab("Terminal");
  await click("button", "New shell");
  await see("#", screen);
  await type("x=6; printf '\\033[38;2;250;180;60m%s\\033[m\\n' started-$x; ls -l", "started-6");
  assert.equal(
    await screen.getByText("started-6").evaluate((span) => getComputedStyle(span).color),
    "rgb(250, 180, 60)",
  );
  terminal = page.url().replace(/.*\/terminal\/(.*)/, "/v1/sandboxes/api/jobs/$1/terminal");

  await page.reload();
  await see("README.md", screen);
  await type("echo reloaded-$x", "reloaded-6");
  await page.keyboard.press("Shift+Escape");
  assert.equal(await page.locator(":focus").innerText(), "Terminal");

  await click("button", "Pause");
  await see("Its open network connections", dialog);
  await confirm("Pause");
  await state("paused");
  await click("button", "Resume and attach");
  await state("running");
  await type("echo resumed-$x", "resumed-6");
  await inspect("terminal");
  excuse(409); // it may have tried to attach again during the pause
});

step("a denied connection has the setting that allows it", async () => {
  await tab("Network");
  await see("Nothing was denied");
  await sh("api", "wget -q -T 60 http://192.0.2.1:8080/ || true");
  await see("--add-egress 192.0.2.1:8080");
  await click("button", "Allow");
  await confirm("Allow");
  await see(/^allowed$/);
  assert.deepEqual((await status("api")).egress, ["192.0.2.1:8080"]);
});

step("settings change", async () => {
  await tab("Settings");
  await fill({ Labels: "team=search\nstage=dev", "Hosts that it may reach": "", "Pause when idle for": "90" }, page);
  await inspect("settings");
  await click("button", "Save");
  await eventually("it is saved", async () => (await status("api")).idle_pause_seconds === 5400);
  const { labels, egress } = await status("api");
  assert.deepEqual([labels, egress], [{ team: "search", stage: "dev" }, undefined]);
});

step("a hostile page on an exposed port can neither call the daemon nor get the cookie", async () => {
  const [{ name: cookie }] = await context.cookies();
  const head = ["HTTP/1.0 200 OK", "Content-Type: text/html", `Set-Cookie: ${cookie}=spoilt; Path=/v1/`, ""].join(
    "\r\n",
  );
  await put("api", "/tmp/reply", `${head}\r\n${readFileSync(`${import.meta.dirname}/hostile.html`)}`);
  await put(
    "api",
    "/tmp/serve",
    'while read -r line && [ "$line" != "$(printf "\\r")" ]; do echo "$line" >>/tmp/heard; done; cat /tmp/reply',
  );
  await snapd("exec", "api", "--detach", "--service", "--", "nc", "-ll", "-p", "8000", "-e", "sh", "/tmp/serve");
  await sh("api", "until netstat -ltn | grep -q :8000; do sleep 0.2; done");

  await tab("Network");
  await click("button", "Expose a port");
  await fill({ "Port in the sandbox": "8000" });
  await confirm("Expose");
  const link = await page.locator("a[target=_blank]").getAttribute("href");
  await inspect("network");

  const hostile = await context.newPage();
  const [own] = await Promise.all([
    hostile.waitForRequest(`${new URL(link).origin}/v1/sandboxes`),
    hostile.goto(`${link}#${new URLSearchParams({ daemon: SNAPD_URL, keyless: KEYLESS_URL, terminal })}`),
  ]);
  assert.equal(await hostile.getByText("These worked").innerText(), "These worked: []");
  assert.ok((await own.allHeaders()).cookie.includes(cookie), "the browser does send it to that port");
  await hostile.close();
  const heard = await sh("api", "cat /tmp/heard");
  assert.ok(heard.includes("GET /v1/sandboxes") && !heard.includes(cookie), heard);
  assert.deepEqual([(await health(SNAPD_URL)).draining, (await health(KEYLESS_URL)).draining], [false, false]);

  await click("button", "Close"); // so the session is not spoilt
  await see("No port is exposed");
});

step("a fork is merged, with its conflict shown first", async () => {
  await tab("History");
  await click("button", "Checkpoint");
  await fill({ Name: "before-the-fix" });
  await confirm("Take it");
  await click("button", "Fork");
  await fill({ "Name of the fork": "try-1" });
  await confirm("Fork");
  await page.getByRole("heading", { name: "try-1" }).waitFor();
  await sh(
    "try-1",
    `sed -i 's/8000/int(os.environ["PORT"])/; s/^import json/&\\nimport os/; s/write(body)/write(body.encode())/' app/server.py; echo 'Set PORT, and run app/server.py.' >>README.md`,
  );
  await sh("api", "sed -i s/8000/8080/ app/server.py");

  await click("link", "api");
  await click("link", "Merge", moment("try-1"));
  await see("app/server.py", page.locator(".report li", { hasText: /^conflict/ }));
  assert.equal(await page.getByRole("button", { name: "Merge" }).count(), 0);
  await inspect("merge");
  await page.getByLabel("Where both have changed").selectOption("from");
  await see(/^settled$/);
  await click("button", "Merge");
  await see("import os", page.locator(".patch .added"));
  assert.match(await snapd("cp", "api:app/server.py", "-"), /os.environ/);
});

step("two points are compared, and one file is restored", async () => {
  await page.getByLabel("Compare from before-the-fix").check();
  await page.reload(); // the URL has them
  await see("PORT = 8000", page.locator(".patch .removed"));
  await see("Set PORT", page.locator(".patch .added"));
  await inspect("history");
  await click("button", "Restore README.md to checkpoint before-the-fix");
  await confirm("Restore");
  await page.locator(".change", { hasText: "README.md" }).waitFor({ state: "detached" });
  assert.equal(await snapd("cp", "api:README.md", "-"), "# api\n");
  assert.match(await snapd("cp", "api:app/server.py", "-"), /os.environ/);
  excuse(404); // an open patch may have been asked for again
});

step("a sandbox rolls back, and another is made from the checkpoint", async () => {
  await click("button", "Roll back", moment("before-the-fix"));
  await confirm("Roll back");
  await see("No file differs");
  await see("api-before-rollback-", page.locator(".toasts")); // a notice stays until it is dismissed
  await click("button", "Dismiss");
  await click("button", "New sandbox", moment("before-the-fix"));
  await fill({ Name: "worker" });
  await confirm("Create");
  await see("From checkpoint");
  assert.equal(await snapd("cp", "worker:app/server.py", "-"), SERVER);
  excuse(409); // its jobs may have been asked for during the rollback
});

step("the list is live, filters, and says what an action would lose", async () => {
  await section("Sandboxes");
  await see("% CPU", row("api"));
  await snapd("pause", "try-1");
  await see("paused", row("try-1"));
  await click("button", "Stop worker");
  await see("every process", dialog);
  await confirm("Stop");
  await see("stopped", row("worker"));
  await inspect("sandboxes");
  await fill({ Filter: "STAGE=dev try" }, page);
  await row("api").waitFor({ state: "detached" });
  await click("button", "Remove try-1");
  await see("Its private workspace", dialog);
  await inspect("confirm");
  await confirm("Remove");
  await see("No sandbox matches");
  await snapd("kill", "api");
  excuse(404); // it asks after a sandbox that it has changed
  excuse(409);
});

step("an archive is uploaded and downloaded, and a refusal names its member and reason", async () => {
  writeFileSync(`${scratch}/notes.txt`, "hello\n");
  writeFileSync(`${scratch}/data.bin`, randomBytes(24 << 20));
  const tar = (name, ...args) =>
    execFileSync("tar", ["-C", scratch, "-cPf", `${scratch}/${name}`, ...args, "notes.txt", "data.bin"]);
  tar("good.tar");
  tar("bad.tar", `--transform=s,notes.txt,../${MARKUP},`);
  await section("Workspaces");
  await click("button", "Upload an archive");
  await fill({ Workspace: "dataset" });
  await dialog.getByLabel("Archive", { exact: true }).setInputFiles(`${scratch}/bad.tar`);
  await click("button", "Upload", dialog);
  await see(`../${MARKUP}`, dialog.getByRole("alert"));
  await see("Reason", dialog.getByRole("alert"));
  excuse(422);
  await inspect("upload");

  await dialog.getByLabel("Archive", { exact: true }).setInputFiles(`${scratch}/good.tar`);
  const progress = await page.evaluateHandle(() => {
    const seen = new Set();
    const note = () => seen.add(document.querySelector("progress")?.max);
    new MutationObserver(note).observe(document.querySelector("dialog"), { subtree: true, childList: true });
    return seen;
  });
  await confirm("Upload");
  assert.ok(await progress.evaluate((seen, size) => seen.has(size), statSync(`${scratch}/good.tar`).size));
  await click("link", "data.bin");
  await see("This is a binary file");
  const { path } = await downloaded("Download");
  assert.equal(execFileSync("tar", ["--zstd", "-xOf", path, "--wildcards", "*notes.txt"]).toString(), "hello\n");
});

step("a workspace has a history too", async () => {
  await tab("History");
  await click("button", "Snapshot");
  await fill({ Name: "uploaded" });
  await confirm("Take it");
  await click("button", "Fork");
  await confirm("Fork");
  await page.getByRole("heading", { name: "dataset-fork", level: 1 }).waitFor();
  writeFileSync(`${scratch}/notes.txt`, "goodbye\n");
  execFileSync("tar", ["-C", scratch, "-czf", `${scratch}/more.tgz`, "notes.txt"]);
  await click("button", "Upload");
  await dialog.getByLabel("Archive", { exact: true }).setInputFiles(`${scratch}/more.tgz`);
  await dialog.getByLabel("Keep the files").check();
  await confirm("Upload");

  await section("Workspaces");
  await row("dataset-fork").waitFor();
  await inspect("workspaces");
  await click("link", "dataset");
  await click("link", "Merge", moment("dataset-fork"));
  await click("button", "Merge");
  await see("goodbye", page.locator(".patch .added"));
  await inspect("workspace");
  await click("button", "Restore", moment("uploaded"));
  await confirm("Restore");
  await see("No file differs");
});

step("storage has a chart", async () => {
  await section("Storage");
  await see("sandboxes", page.locator(".legend"));
  await see("24 MiB", row("dataset"));
  await inspect("storage");
});

step("a list of 10,000 is drawn a page at a time, after honest loading and error states", async () => {
  const stopped = await status("worker");
  const many = Array.from({ length: 10_000 }, (_, i) => ({
    ...stopped,
    name: `box-${i}`,
    labels: { shard: `${i % 7}` },
  }));
  const asked = [];
  await page.route("**/v1/sandboxes", (route) => asked.push(route));
  await page.goto(`${SNAPD_URL}/console/sandboxes`);
  await eventually("it asks", () => asked.length === 1);
  await see("Loading…");
  await asked[0].fulfill({ status: 503, json: { code: "unavailable", message: "the store does not answer" } });
  await see("the store does not answer");
  await page.route("**/v1/sandboxes", (route) => route.fulfill({ json: many }));
  await inspect("error");
  await click("button", "Try again");
  await see("1–25 of 10,000");
  assert.equal(await page.getByRole("row").count(), 26);
  await fill({ Filter: "shard=3" }, page);
  await click("link", "Next");
  await see("26–50 of 1,429");
  await page.unrouteAll();
  excuse(503);
});

step("an ended session asks to sign in, and a daemon without keys needs none", async () => {
  await context.clearCookies();
  await section("Storage");
  await see("Your session has ended.");
  excuse(401);
  await page.goto(`${KEYLESS_URL}/console/no/such/page`);
  await click("button", "Sign in");
  await see("There is no such page");
  await click("button", "Switch between light and dark");
  await page.reload();
  await section("Sandboxes");
  await see("No sandboxes yet");
  assert.equal(await page.evaluate(() => getComputedStyle(document.documentElement).colorScheme), "dark");
});
