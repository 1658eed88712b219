/** Spells out the characters that could hide or reorder text, and the bytes of a name that is not UTF-8. */
export function visible(text: string): string {
  return text.replace(/(?!\t)[\p{Cc}\p{Bidi_Control}\p{Surrogate}\u2028\u2029]/gu, (c) => {
    const code = /\p{Surrogate}/u.test(c) ? c.charCodeAt(0) & 0xff : c.charCodeAt(0);
    return code > 0xff ? `\\u${code.toString(16).padStart(4, "0")}` : `\\x${code.toString(16).padStart(2, "0")}`;
  });
}

/** Shows a job's output roughly as a terminal would leave it: without colours, and with the last state of a progress line. */
export function plainOutput(output: string): string {
  // biome-ignore lint/suspicious/noControlCharactersInRegex: these are the terminal's escape sequences
  const escapes = /\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])|\x07/g;
  return output
    .replace(escapes, "")
    .split("\n")
    .map((line) => visible(line.split("\r").findLast(Boolean) ?? ""))
    .join("\n");
}

/** A browser takes seconds to wrap a line of a million characters. */
const LONGEST_LINE = 2000;

export function shortened(line: string): string {
  if (line.length <= LONGEST_LINE) return line;
  const start = line.slice(0, LONGEST_LINE).replace(/\p{Surrogate}$/u, "");
  return `${start}… (${count(line.length - start.length, "more character")})`;
}

export function bytes(n: number): string {
  const units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), units.length - 1);
  const value = n / 1024 ** power;
  return `${Number(value.toFixed(value < 10 ? 1 : 0))} ${units[power]}`;
}

export function count(n: number, one: string, many = `${one}s`): string {
  return `${n.toLocaleString("en")} ${n === 1 ? one : many}`;
}

export function duration(seconds: number): string {
  if (seconds < 60) return `${Math.round(seconds)} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  if (seconds < 86400) return `${Number((seconds / 3600).toFixed(1))} h`;
  return count(Math.floor(seconds / 86400), "day");
}

export function ago(time: string, now: number): string {
  const seconds = (now - Date.parse(time)) / 1000;
  if (seconds < 60) return "just now";
  return `${duration(seconds < 3600 ? seconds : seconds - (seconds % 3600))} ago`;
}
