// Starts the page, and asks the server for news: often while a job runs, seldom otherwise.

import { getModel, isReady } from "./api.js";
import { Composer } from "./composer.js";
import { announce, byId, setText } from "./dom.js";
import { Gallery } from "./gallery.js";

const BUSY_MILLISECONDS = 700;
const IDLE_MILLISECONDS = 4000;

let wake = () => {};
let isDue = false;

function lookNow() {
  isDue = true;
  wake();
}

async function pause(milliseconds) {
  if (!isDue) await new Promise((resolve) => setTimeout((wake = resolve), milliseconds));
  isDue = false;
}

function showState(state, words) {
  byId("state").dataset.state = state;
  setText(byId("state"), words);
}

function build(model) {
  const composer = new Composer(model, () => {
    announce("The job is in the queue.");
    // On a phone the gallery is below the form.
    if (byId("gallery-title").getBoundingClientRect().top > innerHeight / 2) byId("gallery-title").scrollIntoView();
    lookNow();
  });
  setText(byId("model-name"), model.id);
  byId("studio").hidden = false;
  if (matchMedia("(pointer: fine)").matches) composer.focus();
  return new Gallery(model, (job) => composer.reuse(job));
}

document.onvisibilitychange = lookNow;
for (let gallery = null; ; ) {
  let busy = false;
  try {
    gallery ??= build(await getModel());
    const [ready] = await Promise.all([isReady(), gallery.refresh()]);
    showState(ready ? "ready" : "waiting", ready ? "Ready" : "Warming up");
    busy = gallery.isBusy || !ready;
  } catch (error) {
    showState("offline", error.status ? error.message : "No connection");
  }
  await pause(busy && !document.hidden ? BUSY_MILLISECONDS : IDLE_MILLISECONDS);
}
