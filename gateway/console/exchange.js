// One question and its reply.

import { copyButton, el, show, withAttributes } from "./dom.js";
import { count, duration, facts, rate, whole } from "./format.js";
import { renderMarkdown } from "./markdown.js";

export class Exchange {
  /** `record` is all that is kept of it: question, reasoning, answer, figures, notice and error. */
  constructor(record, again) {
    this.record = { reasoning: "", answer: "", figures: "", ...record };
    this.label = el("summary");
    this.thoughts = el("div.markdown");
    this.reasoning = el("details.reasoning", this.label, this.thoughts);
    this.answer = el("div.answer.markdown");
    this.notes = el("div.notes");
    this.figures = el("span.figures");
    this.copy = el("span", copyButton(() => this.record.answer));
    const retry = el("button.plain.again", "Try again");
    retry.onclick = again;
    // Reasoning is open while it is all there is, until the reader decides otherwise.
    this.label.onclick = () => (this.foldedByHand = true);
    const question = withAttributes(el("p.question", record.question), { dir: "auto" });
    const footer = el("footer.row", this.figures, this.copy, retry);
    this.node = el("article.exchange", question, this.reasoning, this.answer, this.notes, footer);
  }

  /** Takes in a reply's chunks, calling `changed` after each. */
  async receive(chunks, signal, changed) {
    const { record } = this;
    const times = { sent: performance.now() };
    let [finish, usage] = [];
    this.busy = true;
    record.figures = "Waiting for the first token…";
    changed();
    try {
      for await (const chunk of chunks) {
        const { delta, finish_reason, notice } = chunk.choices[0] ?? {};
        record.reasoning += delta?.reasoning_content ?? "";
        record.answer += delta?.content ?? "";
        record.notice ??= notice;
        [finish, usage] = [finish_reason ?? finish, chunk.usage ?? usage];
        if (delta?.reasoning_content || delta?.content || finish_reason) {
          times.last = performance.now();
          times.first ??= times.last;
          record.figures = `Writing for ${duration(times.last - times.first)}…`;
        }
        changed();
      }
      record.notice ??= explain(finish, record.answer);
    } catch (error) {
      if (signal.aborted) record.notice = record.answer ? "Stopped." : "Stopped before the answer began.";
      else record.error = error.message;
    }
    this.busy = false;
    record.figures = usage ? describe(usage, times) : "";
  }

  render() {
    const { reasoning, answer, figures, notice, error } = this.record;
    this.node.ariaBusy = Boolean(this.busy);
    this.reasoning.hidden = !reasoning;
    if (!this.foldedByHand) this.reasoning.open = !answer;
    show(this.label, this.busy && !answer ? "Reasoning…" : "Reasoning");
    renderMarkdown(this.thoughts, reasoning);
    renderMarkdown(this.answer, answer);
    this.copy.hidden = !answer;
    this.notes.hidden = !notice && !error;
    show(this.notes, [notice, error], () =>
      error ? el("p.note.bad", el("b", "Failed: "), error) : el(answer ? "p.note" : "p.note.warn", notice),
    );
    show(this.figures, figures);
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
