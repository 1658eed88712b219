import assert from "node:assert/strict";
import { test } from "node:test";
import { editablePairs, formatPairs, parseList, parsePairs } from "../src/text/fields";
import { ago, bytes, plainOutput, shortened, visible } from "../src/text/format";
import { parsePatch } from "../src/text/patch";
import { exactName, isUTF8, parseQuery, route, withQuery } from "../src/text/query";

/** Yields the same strings in every run, made of the given pieces. */
function* fuzz(pieces) {
  let seed = 1;
  const below = (n) => {
    seed = (seed * 48271) % 2147483647;
    return seed % n;
  };
  for (let i = 0; i < 3000; i++) yield Array.from({ length: below(12) }, () => pieces[below(pieces.length)]).join("");
}

test("any bytes of a name reach the daemon, also through the page's own URL", () => {
  const wire = (name) => unescape(withQuery("", { path: name }).slice("?path=".length));
  for (const raw of fuzz([..."a/ +%&=?#:@\n\xff\x80", "%41", "\xc3\xa9", "\xf0\x9f\x98\x80"])) {
    const buffer = Buffer.from(raw, "latin1");
    const valid = Buffer.from(buffer.toString()).equals(buffer);
    const name = exactName(buffer.toString(), valid ? undefined : buffer.toString("base64"));
    assert.equal(isUTF8(name), valid);
    assert.equal(wire(name), raw);
    assert.equal(wire(parseQuery(withQuery("", { at: "x", file: name })).get("file")), raw);
  }
});

test("a query leaves out what is not set, and a value is one component of a path", () => {
  assert.equal(withQuery("/p", { a: 0, b: "", c: false, d: undefined, e: ["", "x", "y"] }), "/p?a=0&e=x&e=y");
  assert.equal(route`/sandboxes/${"../a?b"}/jobs`, "/sandboxes/..%2Fa%3Fb/jobs");
});

test("pairs are read as people type them", () => {
  for (const text of ["a=1\nb=x=y", "\ufeffa=1\r\nb=x=y\r\n", " a = 1 \n\n\tb=x=y\u00a0", "a=1\rb=x=y"]) {
    assert.deepEqual(parsePairs(text, "Labels"), { a: "1", b: "x=y" });
  }
  assert.deepEqual(Object.keys(parsePairs("__proto__=1", "Labels")), ["__proto__"]);
  assert.throws(() => parsePairs("a=1\nhunter2", "Variables"), { message: "Variables, line 2: write NAME=VALUE" });
  assert.throws(() => parsePairs("a=1\na=2", "Labels"), /line 2: a is there twice/);
  assert.deepEqual(parseList(" a.test, b.test:22,\r\nc "), ["a.test", "b.test:22", "c"]);
});

test("any text is either refused by its line, or read the same a second time", () => {
  for (const text of fuzz([..."ab= \n\r\t", "a=", "b=c"])) {
    let pairs;
    try {
      pairs = parsePairs(text, "Labels");
    } catch (error) {
      assert.match(error.message, /^Labels, line \d+: /);
      continue;
    }
    assert.deepEqual(parsePairs(formatPairs(pairs).join("\n"), "Labels"), pairs);
  }
});

test("a form shows only the pairs that it reads back as they are", () => {
  assert.deepEqual(editablePairs({ a: "x = y", b: "", c: " x", d: "x\ne=y", "f=": "x" }), { a: "x = y", b: "" });
  for (const text of fuzz([..."ab=: \n\r\u00a0"])) {
    const [name, value = ""] = text.split(":");
    const shown = editablePairs({ [name]: value });
    assert.deepEqual(parsePairs(formatPairs(shown).join("\n"), "Labels"), shown);
  }
});

test("a long line is cut between two characters", () => {
  assert.equal(shortened("a😀"), "a😀");
  assert.equal(shortened(`a${"😀".repeat(2000)}`), `a${"😀".repeat(999)}… (2,002 more characters)`);
});

test("a patch's lines are numbered, even those that look like its headers", () => {
  const patch =
    "diff --git a/f b/f\nold mode 100644\n--- a/f\n+++ b/f\n@@ -3,2 +5 @@\n same\n--- gone\n+++ new\r\n\\ No newline\n";
  assert.deepEqual(parsePatch(patch), [
    { kind: "remark", text: "old mode 100644" },
    { kind: "hunk", text: "@@ -3,2 +5 @@" },
    { kind: "same", text: "same", before: 3, after: 5 },
    { kind: "removed", text: "-- gone", before: 4 },
    { kind: "added", text: "++ new␍", after: 6 },
    { kind: "remark", text: "No newline" },
  ]);
});

test("no content of a file changes how its patch is read", () => {
  for (const line of fuzz([..."+- \\@1,", "@@ -1 +1 @@", "diff ", "new mode "])) {
    const lines = parsePatch(`@@ -1 +1 @@\n-${line}\n+${line}\n`).slice(1);
    assert.deepEqual(lines, [
      { kind: "removed", text: line, before: 1 },
      { kind: "added", text: line, after: 1 },
    ]);
  }
});

test("text cannot hide or reorder itself", () => {
  assert.equal(visible("a\u202etxt.exe\n\x1b\udcff\t😀"), "a\\u202etxt.exe\\x0a\\x1b\\xff\t😀");
  assert.equal(plainOutput("\x1b[1;31mred\x1b[0m\r\n10%\r100%\n\x1b]0;title\x07$ "), "red\n100%\n$ ");
  for (const output of fuzz([..."\x1b[]0;m\x07\r\n\b\\\u202ea"])) {
    assert.doesNotMatch(plainOutput(output), /(?!\n)[\p{Cc}\p{Bidi_Control}]/u);
  }
});

test("sizes and times", () => {
  assert.deepEqual([0, 1023, 1536, 10 * 2 ** 30].map(bytes), ["0 B", "1023 B", "1.5 KiB", "10 GiB"]);
  const after = (seconds) => ago("2026-01-01T00:00:00Z", Date.UTC(2026, 0, 1, 0, 0, seconds));
  assert.deepEqual([-5, 59, 61, 7100, 90000].map(after), ["just now", "just now", "1 min ago", "1 h ago", "1 day ago"]);
});
