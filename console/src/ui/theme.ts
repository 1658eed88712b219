// The theme is the system's, unless the user has chosen the other.

const root = document.documentElement;
root.style.colorScheme = localStorage.getItem("theme") ?? "";

export function toggleTheme(): void {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  root.style.colorScheme = root.style.colorScheme === other ? "" : other;
  localStorage.setItem("theme", root.style.colorScheme);
}
