interface PatchLine {
  kind: "hunk" | "added" | "removed" | "same" | "remark";
  text: string;
  /** The line's number in the old file, and in the new one. */
  before?: number;
  after?: number;
}

/** Numbers the lines of a patch in git's format. Of its headers, only the changes of mode stay. */
export function parsePatch(patch: string): PatchLine[] {
  const lines: PatchLine[] = [];
  let [before, after, inHunk] = [0, 0, false];
  for (const line of patch.split("\n")) {
    const hunk = /^@@ -(\d+)\S* \+(\d+)/.exec(line);
    const text = line.slice(1).replace(/\r$/, "␍");
    if (hunk) {
      [before, after, inHunk] = [Number(hunk[1]), Number(hunk[2]), true];
      lines.push({ kind: "hunk", text: line });
    } else if (line.startsWith("diff ")) {
      inHunk = false; // a file that changed its type has two parts
    } else if (!inHunk) {
      if (/^(old|new) mode /.test(line)) lines.push({ kind: "remark", text: line });
    } else if (line.startsWith("+")) {
      lines.push({ kind: "added", text, after: after++ });
    } else if (line.startsWith("-")) {
      lines.push({ kind: "removed", text, before: before++ });
    } else if (line.startsWith(" ")) {
      lines.push({ kind: "same", text, before: before++, after: after++ });
    } else if (line.startsWith("\\")) {
      lines.push({ kind: "remark", text: text.trim() });
    }
  }
  return lines;
}
