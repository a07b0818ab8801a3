// What the browser remembers. It may refuse, and the page then works without.

function store(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(`aviary-v1-${name}`));
      } catch {
        return null;
      }
    },
    // Calls `listener` when another tab has set it.
    watch(name, listener) {
      addEventListener("storage", ({ key }) => key === `aviary-v1-${name}` && listener(this.get(name)));
    },
    set(name, value) {
      try {
        window[area].setItem(`aviary-v1-${name}`, JSON.stringify(value));
      } catch {
        // Blocked or full.
      }
    },
  };
}

export const lasting = store("localStorage");
export const thisTab = store("sessionStorage");
