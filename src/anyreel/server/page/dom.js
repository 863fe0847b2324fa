// Whatever comes from the server enters the page through these, as text.

export const byId = (id) => document.getElementById(id);

export const fromTemplate = (id) => byId(id).content.firstElementChild.cloneNode(true);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** Writing the same text again would make a screen reader repeat it, and drop a selection. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** Show a blob in an image or a video, or nothing for null, and free the one before. */
export function setSource(target, blob) {
  if (target.src) URL.revokeObjectURL(target.src);
  if (blob) target.src = URL.createObjectURL(blob);
  else target.removeAttribute("src");
  target.hidden = !blob;
}

export const announce = (text) => setText(byId("announcement"), text);
