// What outlasts a reload. It belongs to this tab, and goes when the tab is closed.

export function recall(name) {
  try {
    return JSON.parse(sessionStorage.getItem(`baton-${name}`));
  } catch {
    return null;
  }
}

// Gives false if there is no room. The older value is then dropped, or a reload would bring back a stale one.
export function remember(name, value) {
  try {
    sessionStorage.setItem(`baton-${name}`, JSON.stringify(value));
    return true;
  } catch {
    sessionStorage.removeItem(`baton-${name}`);
    return false;
  }
}
