import type { JSX } from "preact";

const PATHS = {
  box: "M8 1.8l5.5 3v6.4L8 14.2l-5.5-3V4.8zM2.5 4.8L8 7.8l5.5-3M8 7.8v6.4",
  camera: "M2 5h2.5l1-2h5l1 2H14v8H2zM8 11a2.2 2.2 0 100-4.4A2.2 2.2 0 008 11z",
  close: "M4 4l8 8M12 4l-8 8",
  download: "M8 2v8M4.5 7L8 10.5 11.5 7M2.5 13.5h11",
  file: "M3.5 1.8H9l3.5 3.5v8.9h-9zM9 1.8v3.5h3.5",
  flag: "M3.5 14.5v-12h9L10.5 5.7l2 3.3h-9",
  folder: "M1.8 3.2H6l1.5 1.8h6.7v8H1.8z",
  fork: "M4.5 2v12M4.5 11c0-4 7-2.5 7-6.5V2",
  link: "M3 13c0-5 3-7 9-7M9 2.5L12.5 6 9 9.5",
  now: "M8 14A6 6 0 108 2a6 6 0 000 12zM8 5v3.3l2 1.2",
  pause: "M5.5 3v10M10.5 3v10",
  play: "M4.5 2.8l8.5 5.2-8.5 5.2z",
  plus: "M8 3v10M3 8h10",
  shield: "M8 1.8l5.2 2v4c0 3.2-2.2 5.4-5.2 6.4-3-1-5.2-3.2-5.2-6.4v-4z",
  stop: "M3.5 3.5h9v9h-9z",
  terminal: "M3 4.5L6.5 8 3 11.5M8.5 12H13",
  theme: "M13.5 9.5A5.8 5.8 0 016.5 2.5a5.8 5.8 0 107 7z",
  trash: "M2.5 4.2h11M6 4V2.2h4V4M4 4.2l.6 9.6h6.8l.6-9.6",
  upload: "M8 11V3M4.5 6L8 2.5 11.5 6M2.5 13.5h11",
};

export type IconName = keyof typeof PATHS;

export function Icon({ name }: { name: IconName }): JSX.Element {
  return (
    <svg class="icon" viewBox="0 0 16 16" aria-hidden="true">
      <path d={PATHS[name]} />
    </svg>
  );
}
