// Goes through every view, as one user's visit. Each step builds on those before it.
// `go test ./test/e2e/snapd -run TestTheConsoleInABrowser` runs it.
import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtempSync, readFileSync, statSync, truncateSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, test } from "node:test";
import {
  browser,
  checkLog,
  confirm,
  context,
  dialog,
  excuse,
  fill,
  inspect,
  page,
  press,
  see,
  sh,
  snapd,
  until,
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

const tab = (name) => press("link", name, page.getByRole("navigation", { name: "Views" }));
const section = (name) => press("link", name, page.getByRole("navigation", { name: "Sections" }));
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
  const [download] = await Promise.all([page.waitForEvent("download"), press("button", button)]);
  return { name: download.suggestedFilename(), path: await download.path() };
}

step("a key signs in, and the browser does not keep it", async () => {
  excuse(401, "/.*"); // the page would ask to sign in after any that is not meant, and so fail its step
  await page.goto(`${SNAPD_URL}/console/workspaces`);
  await fill({ "API key": "wrong" }, page);
  await inspect("sign-in");
  await page.getByLabel("API key").press("Enter");
  await page.getByRole("alert").waitFor();
  await fill({ "API key": SNAPD_API_KEY }, page);
  await press("button", "Sign in");
  await see("No workspaces yet");
  const stored = await context.storageState();
  assert.deepEqual(
    stored.cookies.map((cookie) => cookie.httpOnly),
    [true],
  );
  assert.ok(!JSON.stringify([stored, page.url()]).includes(SNAPD_API_KEY));
  await Promise.all([page.waitForEvent("load"), press("button", "Sign out")]);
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
  await press("button", "New sandbox");
  await dialog.getByText("More settings").press("Enter");
  await fill({ Name: "api", Image: "busybox:host", "Memory in MiB": "256", Labels: "team" });
  await inspect("create");
  await press("button", "Create", dialog);
  await see("Labels, line 1: write NAME=VALUE");
  await fill({ Labels: `team=search\nnote=${MARKUP}` });
  await confirm("Create");
  await state("running");
  await see(`note=${MARKUP}`);
  await until(() => document.activeElement.textContent === "api"); // the button that had the focus is gone
  await until(() => {
    const lines = document.querySelector(".plot")?.querySelectorAll(".line") ?? [];
    return [...lines].flatMap((line) => line.getAttribute("d").split("L")).length > 2;
  });
  await inspect("overview");
});

step("a job shows its output and the files that it changed, with markup as text", async () => {
  await put("api", "app/server.py", SERVER);
  await put("api", "README.md", "# api\n");
  await snapd("snapshot", "api", "first-draft");
  await tab("Jobs");
  await press("button", "Run a command");
  await fill({
    Command: `echo '${MARKUP}' | tee '${MARKUP}'; echo '${SVG}' >logo.svg; echo raw >"$(printf 'caf\\351')"; echo careful >&2`,
  });
  await confirm("Run");
  await see(MARKUP, page.locator(".output"));
  await see("careful", page.locator(".stream-name + .output"));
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
  await press("link", "logo.svg");
  await see(SVG, page.locator("pre"));
  await inspect("preview");
  const { name, path } = await downloaded("Download");
  assert.deepEqual([name, readFileSync(path, "utf8")], ["logo.svg", `${SVG}\n`]);
  for (const [file, text] of [
    [MARKUP, MARKUP],
    ["caf\\xe9", "raw"],
  ]) {
    await page.goBack();
    await press("link", file);
    await see(text, page.locator("pre"));
  }
  await page.goBack();
  await press("link", "dot.png");
  await until(() => document.querySelector("img.picture")?.naturalWidth === 120);
  excuse(404, "/sandboxes/api/history/content");
  await page.getByLabel("As of").selectOption("first-draft");
  await page.getByRole("alert").waitFor(); // it was not there yet
  await press("link", "api");
  await see("README.md");
  assert.equal(await page.getByText("logo.svg").filter({ visible: true }).count(), 0);
});

step("a job is undone", async () => {
  await tab("Jobs");
  await press("button", "Undo");
  await confirm("Restore");
  await tab("Files");
  await row("README.md").waitFor();
  assert.equal(await page.getByRole("row").count(), 3);
});

let terminal;
step("a terminal survives a reload and a pause", async () => {
  const screen = page.locator(".xterm-rows");
  async function type(command, output) {
    await see(/^connected$/);
    await page.locator(".xterm textarea").focus();
    await page.keyboard.insertText(command);
    await page.keyboard.press("Enter");
    await see(output, screen);
  }
  await tab("Terminal");
  await press("button", "New shell");
  await see("#", screen);
  await type("x=6; printf '\\033[38;2;250;180;60m%s\\033[m\\n' started-$x; ls -l", "started-6");
  await until(() =>
    [...document.querySelectorAll(".xterm-rows span")].some(
      (span) => span.textContent === "started-6" && getComputedStyle(span).color === "rgb(250, 180, 60)",
    ),
  );
  terminal = page.url().replace(/.*\/terminal\/(.*)/, "/v1/sandboxes/api/jobs/$1/terminal");

  await page.reload();
  await see(/README\.md.*#/, screen); // keys count once the old output is drawn
  await type("echo reloaded-$x", "reloaded-6");
  await page.keyboard.press("Shift+Escape");
  assert.equal(await page.locator(":focus").innerText(), "Terminal");

  await press("button", "New shell");
  const others = page.getByRole("navigation", { name: "Open terminals" }).locator("a:not([aria-current])");
  await page.waitForURL((url) => !terminal.includes(url.pathname.split("/").at(-1)));
  await see(/^connected$/); // by when it has taken the focus
  await others.filter({ hasText: terminal.split("/").at(-2) }).press("Enter");
  await see("reloaded-6", screen);

  excuse("409|503", "/sandboxes/api/jobs.*"); // the pause can cut a call short
  await press("button", "Pause");
  await see("Its open network connections", dialog);
  await confirm("Pause");
  await state("paused");
  await press("button", "Resume and attach");
  await state("running");
  await type("echo resumed-$x", "resumed-6");
  await inspect("terminal");
});

step("a denied connection has the setting that allows it", async () => {
  await tab("Network");
  await see("Nothing was denied");
  await sh("api", "wget -q http://packages.test/ || true"); // the daemon refuses the name, and never looks it up
  await see("--add-egress packages.test");
  await press("button", "Allow");
  await confirm("Allow");
  await see(/^allowed$/);
  assert.deepEqual((await status("api")).egress, ["packages.test"]);
});

step("settings change, but only those that were edited", async () => {
  await snapd("update", "api", "--label", "poem=two\nlines ");
  await tab("Overview");
  await see("poem=two");
  await tab("Settings");
  await fill({ Labels: "team=search\nstage=dev", "Hosts that it may reach": "", "Pause when idle for": "90" }, page);
  await inspect("settings");
  await Promise.all([page.waitForResponse("**/update"), press("button", "Save")]);
  const { labels, egress, idle_pause_seconds } = await status("api");
  assert.deepEqual(labels, { team: "search", stage: "dev", poem: "two\nlines " });
  assert.deepEqual([egress, idle_pause_seconds], [undefined, 5400]);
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
  await press("button", "Expose a port");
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

  await press("button", "Close"); // so the session is not spoilt
  await see("No port is exposed");
});

step("a fork is merged, with its conflict shown first", async () => {
  await tab("History");
  await press("button", "Checkpoint");
  await fill({ Name: "before-the-fix" });
  await confirm("Take it");
  await press("button", "Fork");
  await fill({ "Name of the fork": "try-1" });
  await confirm("Fork");
  await page.getByRole("heading", { name: "try-1" }).waitFor();
  await sh(
    "try-1",
    `sed -i 's/8000/int(os.environ["PORT"])/; s/^import json/&\\nimport os/; s/write(body)/write(body.encode())/' app/server.py; mv README.md GUIDE.md`,
  );
  await sh("api", "sed -i s/8000/8080/ app/server.py");

  await press("link", "api");
  await press("link", "Merge", moment("try-1"));
  await see("app/server.py", page.locator(".report li", { hasText: /^conflict/ }));
  assert.equal(await page.getByRole("button", { name: "Merge" }).count(), 0);
  await inspect("merge");
  await page.getByLabel("Where both have changed").selectOption("from");
  await see(/^settled$/);
  await press("button", "Merge");
  await see("import os", page.locator(".patch .added"));
  assert.match(await snapd("cp", "api:app/server.py", "-"), /os.environ/);
});

step("two points are compared, and a renamed file is restored", async () => {
  await page.getByLabel("Compare from before-the-fix").press("Space");
  await page.waitForURL(/from=checkpoint/);
  await page.reload(); // the URL has them
  await see("PORT = 8000", page.locator(".patch .removed"));
  await see("README.md → GUIDE.md");
  await inspect("history");
  excuse(404, "/sandboxes/api/diff"); // a patch can be asked for just as its file goes
  await press("button", "Restore README.md to checkpoint before-the-fix");
  await confirm("Restore");
  await page.locator(".change", { hasText: "README.md" }).waitFor({ state: "detached" });
  await tab("Files");
  await row("README.md").waitFor();
  assert.equal(await row("GUIDE.md").count(), 0);
  assert.match(await snapd("cp", "api:app/server.py", "-"), /os.environ/);
});

step("a sandbox rolls back, and another is made from the checkpoint", async () => {
  await page.goBack();
  excuse("409|500|503", "/sandboxes/api/(diff|jobs|snapshots)"); // the rollback can cut a call short
  await press("button", "Roll back", moment("before-the-fix"));
  await confirm("Roll back");
  await see("No file differs");
  await see("api-before-rollback-", page.locator(".toasts")); // a notice stays until it is dismissed
  await press("button", "New sandbox", moment("before-the-fix"));
  await fill({ Name: "worker" });
  await confirm("Create");
  await see("From checkpoint");
  assert.equal(await snapd("cp", "worker:app/server.py", "-"), SERVER);
});

step("the list is live, filters, and says what an action would lose", async () => {
  excuse("409|503", "/sandboxes/[^/]+/stats"); // a pause or a stop can cut a measurement short
  excuse(404, "/sandboxes/try-1"); // it asks after a sandbox that it has changed
  await section("Sandboxes");
  await see("% CPU", row("api"));
  await snapd("pause", "try-1");
  await see("paused", row("try-1"));
  await press("button", "Stop worker");
  await see("every process", dialog);
  await confirm("Stop");
  await see("stopped", row("worker"));
  await inspect("sandboxes");
  await fill({ Filter: "STAGE=dev try" }, page);
  await row("api").waitFor({ state: "detached" });
  await press("button", "Remove try-1");
  await see("Its private workspace", dialog);
  await inspect("confirm");
  await confirm("Remove");
  await see("No sandbox matches");
  await snapd("kill", "api");
});

step("an archive is uploaded and downloaded, and a refusal names its member and reason", async () => {
  writeFileSync(`${scratch}/notes.txt`, "hello\n");
  writeFileSync(`${scratch}/data.bin`, randomBytes(2 << 20));
  const tar = (name, ...args) =>
    execFileSync("tar", ["-C", scratch, "-cPf", `${scratch}/${name}`, ...args, "notes.txt", "data.bin"]);
  tar("good.tar");
  tar("bad.tar", `--transform=s,notes.txt,../${MARKUP},`);
  truncateSync(`${scratch}/bad.tar`, 24 << 20); // so that the refusal comes while the browser still sends
  excuse(422, "/workspaces/dataset/archive");
  await section("Workspaces");
  await press("button", "Upload an archive");
  await fill({ Workspace: "dataset" });
  await dialog.getByLabel("Archive", { exact: true }).setInputFiles(`${scratch}/bad.tar`);
  await press("button", "Upload", dialog);
  await see(`../${MARKUP}`, dialog.getByRole("alert"));
  await see("Reason", dialog.getByRole("alert"));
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
  await press("link", "data.bin");
  await see("This is a binary file");
  const { path } = await downloaded("Download");
  assert.equal(execFileSync("tar", ["--zstd", "-xOf", path, "--wildcards", "*notes.txt"]).toString(), "hello\n");
});

step("a workspace has a history too", async () => {
  await tab("History");
  await press("button", "Snapshot");
  await fill({ Name: "uploaded" });
  await confirm("Take it");
  await press("button", "Fork");
  await confirm("Fork");
  await page.getByRole("heading", { name: "dataset-fork", level: 1 }).waitFor();
  writeFileSync(`${scratch}/notes.txt`, "goodbye\n");
  execFileSync("tar", ["-C", scratch, "-czf", `${scratch}/more.tgz`, "notes.txt"]);
  await press("button", "Upload");
  await dialog.getByLabel("Archive", { exact: true }).setInputFiles(`${scratch}/more.tgz`);
  await dialog.getByLabel("Keep the files").press("Space");
  await confirm("Upload");

  await section("Workspaces");
  await row("dataset-fork").waitFor();
  await inspect("workspaces");
  await press("link", "dataset");
  await press("link", "Merge", moment("dataset-fork"));
  await press("button", "Merge");
  await see("goodbye", page.locator(".patch .added"));
  await inspect("workspace");
  await press("button", "Restore", moment("uploaded"));
  await confirm("Restore");
  await see("No file differs");
});

step("storage has a chart", async () => {
  await section("Storage");
  await see("sandboxes", page.locator(".legend"));
  await see("2 MiB", row("dataset"));
  await inspect("storage");
});

step("a list of 10,000 is drawn a page at a time, after honest loading and error states", async () => {
  const { image, created } = await status("worker");
  const many = Array.from({ length: 10_000 }, (_, i) => ({
    name: `box-${i}`,
    state: "stopped",
    labels: { shard: `${i % 7}` },
    image,
    created,
  }));
  let answer;
  let reply = new Promise((resolve) => {
    answer = resolve;
  });
  excuse(503, "/sandboxes");
  await page.route("**/v1/sandboxes", async (route) => route.fulfill(await reply));
  await Promise.all([page.waitForRequest("**/v1/sandboxes"), page.goto(`${SNAPD_URL}/console/sandboxes`)]);
  await see("Loading…");
  answer({ status: 503, json: { code: "unavailable", message: "the store does not answer" } });
  await see("the store does not answer");
  await inspect("error");
  reply = { json: many };
  await press("button", "Try again");
  await see("1–25 of 10,000");
  assert.equal(await page.getByRole("row").count(), 26);
  await fill({ Filter: "shard=3" }, page);
  await press("link", "Next");
  await see("26–50 of 1,429");
  await page.unrouteAll();
});

step("an ended session asks to sign in, and takes a link that is pasted into its tab", async () => {
  await context.clearCookies();
  await page.evaluate(() => document.querySelector("a[href$=storage]")?.click()); // unless the page has found out
  await see("Your session has ended.");
  const { hash } = new URL(await snapd("console", "--print"));
  await page.evaluate((hash) => location.assign(hash), hash);
  await see("Sign out");
});

step("a daemon without keys needs none, and the theme is kept", async () => {
  await page.goto(`${KEYLESS_URL}/console/no/such/page`);
  await press("button", "Sign in");
  await see("There is no such page");
  await press("button", "Switch between light and dark");
  await page.reload();
  await section("Sandboxes");
  await see("No sandboxes yet");
  assert.equal(await page.evaluate(() => getComputedStyle(document.documentElement).colorScheme), "dark");
});
