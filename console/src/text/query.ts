// A file's name need not be UTF-8. Such a name is held with each byte above 127 as a lone surrogate,
// from U+DC80 to U+DCFF. URLSearchParams would replace those, so queries are written and read here.

export type Query = Record<string, string | number | boolean | string[] | undefined>;

const RAW_BYTE = 0xdc00;

function fromBytes(bytes: string): string {
  return bytes.replace(/[\x80-\xff]/g, (byte) => String.fromCharCode(RAW_BYTE + byte.charCodeAt(0)));
}

/** Joins the two members in which the API gives a name. */
export function exactName(name: string, base64: string | undefined): string {
  return base64 ? fromBytes(atob(base64)) : name;
}

/** Only such a name fits into a JSON body. */
export function isUTF8(name: string): boolean {
  return !/\p{Surrogate}/u.test(name);
}

function encode(text: string): string {
  return text
    .replace(/./gsu, (c) => (isUTF8(c) ? encodeURIComponent(c) : `%${(c.charCodeAt(0) & 0xff).toString(16)}`))
    .replace(/%2F|%3A|%40/g, decodeURIComponent);
}

function decode(text: string): string {
  const spaced = text.replaceAll("+", " ");
  try {
    return decodeURIComponent(spaced);
  } catch {
    return spaced.replace(/%([\da-f]{2})/gi, (_, hex) => fromBytes(String.fromCharCode(Number.parseInt(hex, 16))));
  }
}

/** Leaves out what is undefined, empty or false. */
export function withQuery(path: string, query: Query): string {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values].flat().flatMap((value) => (value || value === 0 ? `${name}=${encode(String(value))}` : [])),
  );
  return pairs.length ? `${path}?${pairs.join("&")}` : path;
}

export function parseQuery(search: string): Map<string, string> {
  const pairs = search.matchAll(/([^?&=]+)=([^&]*)/g);
  return new Map(Array.from(pairs, ([, name = "", value = ""]) => [name, decode(value)]));
}

/** A template tag for a URL's path. Each value becomes one component. */
export function route(parts: TemplateStringsArray, ...values: (string | number)[]): string {
  return String.raw({ raw: parts }, ...values.map((value) => encodeURIComponent(value)));
}
