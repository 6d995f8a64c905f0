// What a step's words leave open: its new terms, and the questions that arise there, answered.

const ROW_STYLES = ["dim", "bold"];

const answersAt = (step) => trace.answers.filter(({ steps }) => steps.includes(step));

function definitions(terms) {
  return terms.map(([name, meaning]) =>
    element("span", {}, element("dfn", {}, name), ` ${meaning}. `),
  );
}

/** A step's terms get a button of their own on a screen that has no room to show them. */
function panelsAt(name) {
  const { terms } = stepNamed(name);
  const glossary = {
    topic: "terms",
    title: `Terms: ${terms.map(([term]) => term).join(", ")}`,
    parts: [{ terms }],
  };
  return [...(terms.length ? [glossary] : []), ...answersAt(name)];
}

function answerTable({ title, rows, align, styles, heads = [] }) {
  const line = (texts, at) => {
    const classes = ROW_STYLES.filter((style) => styles[at]?.includes(style));
    const cells = texts.map((text, column) => {
      const made = element("td", align[column] === ">" ? { class: "right" } : {}, isolated(text));
      if (at === 0 && Number.isInteger(heads[column]))
        colourAsHead(made, heads[column]).classList.add("of-head");
      return made;
    });
    return element("tr", { class: classes.join(" ") }, ...cells);
  };
  return element("table", {}, title ? element("caption", {}, title) : "", ...rows.map(line));
}

function answerPart({ text, style, tables, terms }) {
  if (terms) return element("p", { class: "terms" }, ...definitions(terms));
  if (tables) return element("div", { class: "tables" }, ...tables.map(answerTable));
  if (style === "bold") return element("h4", {}, text);
  return element("p", {}, style === "italic" ? element("code", {}, text) : text);
}

const answers = {
  step: null, // what is drawn, so that the focus and the scrolling survive other changes
  topic: null,

  render() {
    const panels = panelsAt(state.step);
    if (state.step !== this.step) {
      byId("new-terms").replaceChildren(...definitions(stepNamed(state.step).terms));
      byId("questions").replaceChildren(...panels.map(this.button));
    }
    for (const button of byId("questions").children)
      button.setAttribute("aria-expanded", button.value === state.answer);
    const open = panels.find(({ topic }) => topic === state.answer);
    const panel = byId("answer");
    if (!open && panel.contains(document.activeElement))
      byId("questions").querySelector(`[value="${this.topic}"]`)?.focus();
    panel.hidden = !open;
    if (open && (open.topic !== this.topic || open.topic === "terms")) {
      byId("answer-title").textContent = open.title;
      byId("answer-body").replaceChildren(...open.parts.map(answerPart));
      byId("answer-body").scrollTop = 0;
    }
    [this.step, this.topic] = [state.step, state.answer];
  },

  button({ topic, title }) {
    const toggle = () => update({ answer: state.answer === topic ? null : topic });
    return actionButton(toggle, { value: topic, "aria-controls": "answer" }, title);
  },

  /** Under the steps: every question and every term, so that either can be searched for. */
  writeIndex() {
    const link = ({ topic, title, steps: [step] }) => {
      const open = () => {
        goToStep(step);
        update({ answer: topic });
        scrollTo(0, 0);
      };
      return element("li", {}, actionButton(open, {}, title));
    };
    byId("all-questions").append(...trace.answers.map(link));
    byId("all-terms").append(...definitions(trace.steps.flatMap(({ terms }) => terms)));
  },
};
