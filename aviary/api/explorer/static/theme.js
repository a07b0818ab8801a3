// A plain script, so that it runs before the first paint.
{
  const root = document.documentElement;
  try {
    root.dataset.theme = localStorage.getItem("aviary-v1-theme") ?? "";
  } catch {
    // Storage is blocked, so the system's theme applies.
  }
  addEventListener("DOMContentLoaded", () => {
    document.getElementById("theme-button").addEventListener("click", () => {
      const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
      const next = (root.dataset.theme || system) === "dark" ? "light" : "dark";
      root.dataset.theme = next === system ? "" : next;
      try {
        localStorage.setItem("aviary-v1-theme", root.dataset.theme);
      } catch {
        // The choice then lasts until the page is loaded again.
      }
    });
  });
}
