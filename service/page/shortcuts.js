/**
 * Bind keyboard shortcuts until `signal` aborts. The keys of `actions` are lower case, such as "n" or "ctrl+shift+z".
 * While a text field has focus, only Escape and the signing shortcuts are active.
 * @type {(actions: Record<string, ((event: KeyboardEvent) => unknown) | undefined>, signal: AbortSignal) => void}
 */
export function registerShortcuts(actions, signal) {
  const handleKeydown = (/** @type {KeyboardEvent} */ event) => {
    const shortcut =
      (event.ctrlKey || event.metaKey ? (event.shiftKey ? "ctrl+shift+" : "ctrl+") : "") + event.key?.toLowerCase();
    const isTyping =
      event.target instanceof Element &&
      event.target.matches(TEXT_FIELD_SELECTOR) &&
      !SHORTCUTS_ALLOWED_WHILE_TYPING.includes(shortcut);
    if (
      !actions[shortcut] ||
      isTyping ||
      event.defaultPrevented ||
      event.altKey ||
      document.querySelector("dialog[open]")
    )
      return;
    event.preventDefault();
    // Ignore auto-repeat for signing shortcuts, so that a held key cannot sign several studies.
    if (!(event.repeat && SIGNING_SHORTCUTS.includes(shortcut))) actions[shortcut](event);
  };
  addEventListener("keydown", handleKeydown, { signal });
}

const TEXT_FIELD_SELECTOR = "textarea, select, input:not([type=range], [type=checkbox])";
const SIGNING_SHORTCUTS = ["ctrl+s", "ctrl+enter"];
const SHORTCUTS_ALLOWED_WHILE_TYPING = [...SIGNING_SHORTCUTS, "escape"];
