// Shows a reply: text as it arrives, and sound and pictures once they are whole.

import { element } from "../page/dom.js";
import { folded } from "./prose.js";

// A browser lays out more than this slowly. All of it can still be saved.
const MOST_SHOWN = 200_000;
const LONGEST_BASE64 = 200;

export class ReplyView {
  constructor() {
    this.element = element("section", { className: "reply", ariaLabel: "Reply" });
    this.urls = [];
  }

  release() {
    this.urls.splice(0).forEach(URL.revokeObjectURL);
  }

  begin() {
    this.release();
    this.started = performance.now();
    this.state = element("p", { className: "state", role: "status" }, "Waiting for the reply…");
    this.element.replaceChildren(this.state);
  }

  fail(message) {
    this.state.className = "state bad";
    this.state.textContent = message;
  }

  async show(response) {
    const type = (response.headers.get("content-type") ?? "").split(";")[0];
    const status = `${response.status} ${response.statusText}`.trim();
    const isMedia = /^(audio|image)\//.test(type);
    const text = element("pre", { tabIndex: 0, hidden: isMedia });
    const headers = () => element("pre", "", [...response.headers].map((pair) => pair.join(": ")).join("\n"));
    this.state.textContent = `${status} · receiving…`;
    this.element.append(folded("Headers", headers), text);
    this.element.scrollIntoView({ block: "nearest" });

    const parts = [];
    const decoder = new TextDecoder();
    let room = isMedia ? 0 : MOST_SHOWN;
    const reader = response.body?.getReader();
    for (let part = await reader?.read(); part && !part.done; part = await reader.read()) {
      parts.push(part.value);
      if (room <= 0) continue;
      // FastChat ends each frame with a zero byte.
      const more = decoder.decode(part.value, { stream: true }).replaceAll("\0", "\n");
      const isAtEnd = text.scrollTop + text.clientHeight >= text.scrollHeight - 4;
      text.append(more.slice(0, room), (room -= more.length) <= 0 ? "…" : "");
      if (isAtEnd) text.scrollTop = text.scrollHeight;
    }

    const blob = new Blob(parts, { type });
    const seconds = ((performance.now() - this.started) / 1000).toFixed(2);
    if (type === "application/json" && blob.size) await this.showJson(blob, text);
    if (isMedia) this.showMedia(blob);
    text.hidden ||= !blob.size;
    if (blob.size) this.element.append(element("a", { href: this.urlOf(blob), download: "reply" }, "Save the reply"));
    this.state.className = `state ${response.ok ? "good" : "bad"}`;
    this.state.textContent = `${status} · ${seconds} s · ${blob.size.toLocaleString("en")} bytes`;
    this.element.scrollIntoView({ block: "nearest" });
  }

  async showJson(blob, text) {
    // A seed may have more digits than a number here keeps.
    const exactly = (_, value, { source } = {}) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(source) : value);
    const shown = JSON.stringify(JSON.parse(await blob.text(), exactly), (name, value) => {
      if (name !== "b64_json" || typeof value !== "string") return value;
      this.showMedia(new Blob([bytesOf(value)], { type: "image/png" })); // A browser reads the format from the bytes.
      return `${value.slice(0, LONGEST_BASE64)}…`;
    }, 2);
    text.textContent = shown.length > MOST_SHOWN ? `${shown.slice(0, MOST_SHOWN)}…` : shown;
    text.scrollTop = 0;
  }

  showMedia(blob) {
    if (blob.type === "audio/pcm") return this.element.append(element("p", "", "A browser cannot play bare samples."));
    const src = this.urlOf(blob);
    const isSound = blob.type.startsWith("audio/");
    this.state.after(isSound ? element("audio", { src, controls: true }) : element("img", { src, alt: "The reply's picture" }));
  }

  urlOf(blob) {
    this.urls.push(URL.createObjectURL(blob));
    return this.urls.at(-1);
  }
}

export const bytesOf = (base64) => Uint8Array.from(atob(base64), (letter) => letter.charCodeAt(0));
