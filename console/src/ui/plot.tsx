import type { JSX } from "preact";
import { duration } from "../text/format";
import { Card } from "./parts";

/** A plot widens from the least span to this one, as its points arrive. */
export const PLOT_SPAN_MS = 10 * 60_000;
const LEAST_SPAN_MS = 30_000;
/** No line is drawn across a longer time without a point. */
const GAP_MS = 15_000;

type Point = [time: number, value: number];

interface PlotProps {
  title: string;
  color: string;
  points: Point[];
  most: number;
  format: (value: number) => string;
}

function stretches(points: Point[]): Point[][] {
  const all: Point[][] = [];
  points.forEach((point, i) => {
    if (point[0] - (points[i - 1]?.[0] ?? 0) > GAP_MS) all.push([]);
    all.at(-1)?.push(point);
  });
  return all;
}

export function Plot({ title, color, points, most, format }: PlotProps): JSX.Element {
  const [end, latest] = points.at(-1) ?? [0, 0];
  const span = Math.max(LEAST_SPAN_MS, Math.ceil((end - (points[0]?.[0] ?? 0)) / LEAST_SPAN_MS) * LEAST_SPAN_MS);
  const x = (time: number): number => 100 - (100 * (end - time)) / span;
  const y = (value: number): number => 100 - 100 * Math.min(value / (most || 1), 1);
  const peak = Math.max(...points.map(([, value]) => value));
  return (
    <Card title={title} actions={<strong>{format(latest)}</strong>}>
      <div class="plot" style={{ color: `var(--${color})` }}>
        <div class="axis y">
          <span>{format(most)}</span>
          <span>{format(most / 2)}</span>
          <span>0</span>
        </div>
        <svg
          viewBox="0 0 100 100"
          preserveAspectRatio="none"
          role="img"
          aria-label={`${title}, at most ${format(peak)}`}
        >
          <path class="grid" d="M0 0H100M0 50H100M0 100H100" />
          {stretches(points).map((stretch) => {
            const line = stretch.map(([time, value]) => `${x(time)} ${y(value)}`).join("L");
            return (
              <g key={stretch[0]?.[0]}>
                <path class="area" d={`M${line}V100H${x(stretch[0]?.[0] ?? end)}z`} />
                <path class="line" d={`M${line}h0`} />
              </g>
            );
          })}
        </svg>
        <div class="axis x">
          <span>{span % 60_000 ? `${span / 1000} s` : duration(span / 1000)} ago</span>
          <span>now</span>
        </div>
      </div>
    </Card>
  );
}
