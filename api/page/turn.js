// One question and its reply, on screen.

import { button, copyButton, element, setText } from "./dom.js";
import { facts } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { describeWait } from "./picker.js";

export const isUnderWay = ({ state }) => ["waiting", "writing", "reconnecting"].includes(state);
// A question that failed could fail every later one too, as a damaged picture would.
export const isInConversation = ({ state, content }) => state === "done" || (state === "stopped" && Boolean(content));

export class TurnView {
  #turn;
  #reply = element("div", "turn reply");
  #thoughts = element("p");
  #reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), this.#thoughts);
  #markdown;
  #marks = [];
  #status = element("p", "status");
  #about = element("p", "faint grow timings");
  #copy;
  #retry;
  #isThinking = false;
  #timer;
  #notBefore = 0;

  constructor(turn, onRetry) {
    const question = element("div", "turn user", turn.text);
    if (turn.picture) question.prepend(Object.assign(new Image(), { src: turn.picture.url, alt: turn.picture.name }));
    const answer = element("div", "markdown");
    this.#turn = turn;
    this.#markdown = new MarkdownView(answer);
    this.#copy = copyButton("Copy the reply", () => turn.content);
    this.#retry = button("Try again", onRetry, "quiet small retry");
    this.#reply.append(this.#reasoning, answer, this.#status, element("div", "bar", this.#about, this.#copy, this.#retry));
    this.node = element("div", "exchange", question, this.#reply);
    this.show();
  }

  // However fast the tokens come and however large the reply, showing it takes a fifth of the time at most.
  showSoon() {
    this.#timer ??= setTimeout(() => this.show(), Math.max(this.#notBefore - performance.now(), 30));
  }

  show() {
    const [turn, start] = [this.#turn, performance.now()];
    clearTimeout(this.#timer);
    this.#timer = null;
    for (const { at, worker } of turn.handovers.slice(this.#marks.length)) {
      this.#marks.push({ at, node: element("mark", "handover", `taken over by ${worker}`) });
    }
    this.#markdown.show(turn.content, this.#marks);
    this.#showReasoning();
    this.#reply.dataset.turn = turn.state;
    this.#reply.ariaBusy = isUnderWay(turn);
    this.#status.classList.toggle("error", turn.state === "failed");
    setText(this.#status, statusOf(turn));
    setText(this.#about, isUnderWay(turn) ? "" : facts(turn.model.split("/").at(-1), turn.timings));
    this.#copy.hidden = isUnderWay(turn) || !turn.content;
    this.#retry.hidden = isUnderWay(turn);
    this.#notBefore = start + 5 * (performance.now() - start);
  }

  // It opens while the model thinks and closes when the answer begins. In between, the reader's choice stands.
  #showReasoning() {
    const { reasoning, content } = this.#turn;
    const isThinking = Boolean(reasoning) && !content;
    if (isThinking !== this.#isThinking) this.#reasoning.open = this.#isThinking = isThinking;
    this.#reasoning.hidden = !reasoning;
    setText(this.#thoughts, reasoning.trim());
  }
}

function statusOf(turn) {
  const leftOut = isInConversation(turn) ? "" : " This turn is left out of the conversation.";
  if (turn.state === "waiting") return describeWait(turn.model);
  if (turn.state === "writing") return turn.isStalled ? describeWait(turn.model) : "";
  if (turn.state === "reconnecting") return "The connection was lost. The reply goes on when the gateway is back…";
  if (turn.state === "stopped") return `Stopped.${leftOut}`;
  if (turn.state === "failed") return `${turn.error}${leftOut}`;
  if (turn.finishReason === "length") return "The reply reached its limit of tokens.";
  return turn.content || turn.reasoning ? "" : "The model gave an empty reply.";
}
