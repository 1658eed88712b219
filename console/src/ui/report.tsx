import type { JSX } from "preact";
import type { Report } from "../api/types";
import { visible } from "../text/format";
import { exactName } from "../text/query";
import { Badge, type Tone } from "./parts";

/** The paths that a merge or an upload reports under one word. The daemon names only the first of them. */
export function ReportList({ word, tone, report }: { word: string; tone: Tone; report?: Report }): JSX.Element | null {
  if (!report?.count) return null;
  const first = report.first ?? [];
  return (
    <ul class="report">
      {first.map(({ path, path_base64, reason }) => (
        <li key={path_base64 ?? path}>
          <Badge tone={tone}>{word}</Badge>
          <code>{visible(exactName(path, path_base64))}</code>
          <span class="muted">{reason}</span>
        </li>
      ))}
      {report.count > first.length && (
        <li class="muted">and {(report.count - first.length).toLocaleString("en")} more</li>
      )}
    </ul>
  );
}
