// One turn: a question and its reply. Each try and each edit is kept, as an attempt.

import { copyButton, el, onEnter, show, withAttributes } from "./dom.js";
import { count, duration, facts, rate, whole } from "./format.js";
import { Markdown } from "./markdown.js";

/** What is saved of a reply while it arrives says this. */
const INTERRUPTED = "The page was closed, or this reply is still arriving in another tab.";
const FULL =
  "This conversation no longer fits the model's context. Leave out earlier turns, edit this one, or start a new chat.";

export class Exchange {
  /** `turn` is all that is kept of it. `chat` has `ask(question)`, which says whether it has, and `changed()`. */
  constructor(turn, chat) {
    this.turn = turn;
    this.question = withAttributes(el("p.question"), { dir: "auto" });
    this.label = el("summary");
    [this.thoughts, this.answer] = [new Markdown("div"), new Markdown("div.answer")];
    this.reasoning = el("details.reasoning", this.label, this.thoughts.node);
    this.notes = el("div.notes");
    this.figures = el("span.figures");
    // Reasoning is open while it is all there is, until the reader decides otherwise.
    this.label.onclick = () => (this.foldedByHand = true);

    const button = (kind, label, onclick) => Object.assign(el(kind, label), { onclick });
    const change = (edit) => () => {
      edit();
      this.failure = null;
      this.render();
      chat.changed();
    };
    this.copy = el("span", copyButton(() => this.attempt.answer));
    this.pager = button("button.plain", "", change(() => (turn.shown = (turn.shown + 1) % turn.attempts.length)));
    this.leave = button("button.plain", "", change(() => (turn.leftOut = !turn.leftOut)));
    const retry = button("button.plain.again", "Try again", () => chat.ask(this.attempt.question));
    const edit = button("button.plain", "Edit", () => this.edit(chat.ask));
    const footer = el("footer.row", this.figures, el("span.row", this.pager, this.copy, edit, this.leave, retry));
    this.node = el("article.exchange", this.question, this.reasoning, this.answer.node, this.notes, footer);
    this.node.ariaBusy = false;
  }

  get attempt() {
    return this.turn.attempts[this.turn.shown];
  }

  edit(ask) {
    const field = withAttributes(el("textarea"), { "aria-label": "Question", dir: "auto" });
    const [cancel, submit] = [el("button.plain", "Cancel"), el("button.primary", "Ask")];
    const editor = el("div.editor", field, el("div.row", cancel, submit));
    cancel.onclick = () => editor.replaceWith(this.question);
    submit.onclick = () => field.value.trim() && ask(field.value) && cancel.onclick();
    onEnter(field, submit.onclick);
    field.value = this.attempt.question;
    this.question.replaceWith(editor);
    field.focus();
  }

  /** Takes in a reply's chunks. An earlier answer stays on show until there is something of the new one. */
  async receive(question, waiting, chunks, signal) {
    const { turn } = this;
    const attempt = { question, reasoning: "", answer: "", figures: "", notice: INTERRUPTED };
    const begin = () => {
      if (this.attempt === attempt) return;
      // One that came to nothing is not worth keeping.
      turn.attempts = turn.attempts.filter(({ reasoning, answer }) => reasoning || answer).concat(attempt);
      turn.shown = turn.attempts.length - 1;
    };
    if (!this.attempt?.answer || question !== this.attempt.question) begin();
    const times = { sent: performance.now() };
    let [finish, usage, model, notice, frame] = [];
    [this.progress, this.failure] = [waiting, null];
    this.render();
    try {
      for await (const chunk of chunks) {
        const { delta, finish_reason, notice: said } = chunk.choices[0] ?? {};
        attempt.reasoning += delta?.reasoning_content ?? "";
        attempt.answer += delta?.content ?? "";
        [finish, usage, model, notice] = [finish_reason ?? finish, chunk.usage ?? usage, chunk.model, notice ?? said];
        if (delta?.reasoning_content || delta?.content || finish_reason) {
          begin();
          times.last = performance.now();
          times.first ??= times.last;
          this.progress = `Writing for ${duration(times.last - times.first)}…`;
        }
        frame ??= requestAnimationFrame(() => {
          frame = null;
          this.render();
        });
      }
      attempt.notice = notice ?? explain(finish, attempt.answer);
    } catch (error) {
      attempt.notice = signal.aborted ? (attempt.answer ? "Stopped." : "Stopped before the answer began.") : null;
      if (!signal.aborted) attempt.error = error.code === "context_length_exceeded" ? FULL : error.message;
    }
    attempt.figures = facts(usage && describe(usage, times), model?.split("/").at(-1));
    [this.progress, this.failure] = [null, this.attempt === attempt ? null : attempt.error];
    await this.render();
  }

  /** Resolves once the Markdown is shown too. */
  render() {
    const { attempts, shown, leftOut } = this.turn;
    const { question, reasoning = "", answer = "", figures } = this.attempt;
    const busy = Boolean(this.progress);
    const [notice, error] = busy ? [] : [this.attempt.notice, this.failure ?? this.attempt.error];
    this.node.classList.toggle("left-out", Boolean(leftOut));
    show(this.question, question);
    this.reasoning.hidden = !reasoning;
    if (!this.foldedByHand) this.reasoning.open = !answer;
    show(this.label, busy && !answer ? "Reasoning…" : "Reasoning");
    this.copy.hidden = this.leave.hidden = !answer;
    this.pager.hidden = attempts.length < 2;
    show(this.pager, `Answer ${shown + 1} of ${attempts.length}`);
    show(this.leave, leftOut ? "Put back" : "Leave out");
    this.notes.hidden = !notice && !error;
    show(this.notes, [notice, error], () =>
      error ? el("p.note.bad", el("b", "Failed: "), error) : el(answer ? "p.note" : "p.note.warn", notice),
    );
    show(this.figures, this.progress ?? (leftOut ? "Not sent to the model" : figures));
    return Promise.all([this.thoughts.show(reasoning, busy), this.answer.show(answer, busy)]);
  }
}

/** Why a reply is short or empty, where the server has not said. */
function explain(finish, answer) {
  if (finish === "length") return "The reply reached the output limit or the end of the context.";
  return answer.trim() ? null : "The model ended its turn without writing an answer.";
}

function describe(usage, { sent, first, last }) {
  const tokens = usage.completion_tokens;
  const reasoning = usage.completion_tokens_details?.reasoning_tokens;
  const cached = usage.prompt_tokens_details?.cached_tokens;
  return facts(
    tokens > 1 && last > first && rate((1000 * (tokens - 1)) / (last - first)),
    count(tokens, "token") + (reasoning ? ` (${whole(reasoning)} reasoning)` : ""),
    first && `first after ${duration(first - sent)}`,
    `prompt ${whole(usage.prompt_tokens)}` + (cached ? ` (${whole(cached)} cached)` : ""),
  );
}
