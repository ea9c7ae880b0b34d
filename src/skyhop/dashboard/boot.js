// Loads the rest. If a file does not arrive, as when the network changes meanwhile, it tries once more.

const KEY = "skyhop reloaded";

import("./main.js").then(
  () => sessionStorage.removeItem(KEY),
  (error) => {
    const message = `The dashboard did not load (${error.message}). Reload the page, or update the browser.`;
    if (sessionStorage.getItem(KEY)) return document.getElementById("app").append(message);
    sessionStorage.setItem(KEY, "yes");
    location.reload();
  },
);
