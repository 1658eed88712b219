// Reads what people type into forms.

/** Splits at commas and white space. */
export function parseList(text: string): string[] {
  return text.split(/[\s,]+/).filter(Boolean);
}

/** Reads one NAME=VALUE from each line. An error names the line and not its text, which may be a secret. */
export function parsePairs(text: string, field: string): Record<string, string> {
  const pairs = new Map<string, string>();
  text.split(/\r\n|[\r\n]/).forEach((line, i) => {
    if (!line.trim()) return;
    const at = line.indexOf("=");
    const name = line.slice(0, Math.max(at, 0)).trim();
    if (!name) throw new Error(`${field}, line ${i + 1}: write NAME=VALUE`);
    if (pairs.has(name)) throw new Error(`${field}, line ${i + 1}: ${name} is there twice`);
    pairs.set(name, line.slice(at + 1).trim());
  });
  return Object.fromEntries(pairs);
}

/** Leaves out the pairs that `parsePairs` would not read back as they are. */
export function editablePairs(pairs: Record<string, string> = {}): Record<string, string> {
  const fits = (text: string): boolean => text === text.trim() && !/[\r\n\0]/.test(text);
  return Object.fromEntries(
    Object.entries(pairs).filter(([name, value]) => name && !name.includes("=") && fits(name) && fits(value)),
  );
}

export function formatPairs(pairs: Record<string, string> = {}): string[] {
  return Object.entries(pairs).map(([name, value]) => `${name}=${value}`);
}
