import type { JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { getBytes } from "../api/http";
import { bytes, visible } from "../text/format";
import { withQuery } from "../text/query";
import { Loaded, useLoad } from "../ui/load";
import { Empty, Note } from "../ui/parts";
import type { PathAtPoint } from "./files";
import { NOW } from "./history";

const MOST_TEXT = 256 << 10;
const MOST_PICTURE = 16 << 20;

/** Only formats that cannot hold a script. A blob belongs to our origin, so SVG and HTML are shown as text. */
const PICTURES = new Map([
  ["png", "image/png"],
  ["jpg", "image/jpeg"],
  ["jpeg", "image/jpeg"],
  ["gif", "image/gif"],
  ["webp", "image/webp"],
]);

export function Preview({ history, at, path }: PathAtPoint): JSX.Element {
  const type = PICTURES.get(path.slice(path.lastIndexOf(".") + 1).toLowerCase());
  const most = type ? MOST_PICTURE : MOST_TEXT;
  const [content, query] = history.locate("content", at, path);
  const url = withQuery(content, { ...query, limit: most + 1 });
  return (
    <Loaded from={useLoad(url, (signal) => getBytes(url, signal), { on: at === NOW ? history.outdatedBy : undefined })}>
      {(data) => {
        if (data.byteLength === 0) return <Empty icon="file" title="This file is empty" />;
        if (!type) return <Text data={data} />;
        return data.byteLength > most ? (
          <NoPreview why="This picture is too large to show" />
        ) : (
          <Picture data={data} type={type} />
        );
      }}
    </Loaded>
  );
}

function NoPreview({ why }: { why: string }): JSX.Element {
  return (
    <Empty icon="file" title={why}>
      Download it instead.
    </Empty>
  );
}

function Text({ data }: { data: ArrayBuffer }): JSX.Element {
  const start = new Uint8Array(data.slice(0, MOST_TEXT));
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[start.subarray(0, 2).join()];
  const text = new TextDecoder(encoding).decode(start, { stream: data.byteLength > MOST_TEXT });
  if (text.includes("\0")) return <NoPreview why="This is a binary file" />;
  return (
    <>
      {data.byteLength > MOST_TEXT && <Note>Only its first {bytes(MOST_TEXT)} are shown.</Note>}
      <pre class="text" tabIndex={0}>
        {text.split(/\r?\n/).map(visible).join("\n")}
      </pre>
    </>
  );
}

function Picture({ data, type }: { data: ArrayBuffer; type: string }): JSX.Element {
  const url = useMemo(() => URL.createObjectURL(new Blob([data], { type })), [data]);
  useEffect(() => () => URL.revokeObjectURL(url), [url]);
  const [broken, setBroken] = useState("");
  if (broken === url) return <NoPreview why="This file is not the picture that its name says" />;
  return <img class="picture" src={url} alt="The file's content" onError={() => setBroken(url)} />;
}
