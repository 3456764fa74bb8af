"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const PAGE = 100; // episodes listed at a time

// Strings become text nodes, so nothing in a passage is ever read as HTML.
function make(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

function styled(element, style) {
  Object.assign(element.style, style);
  return element;
}

const dot = (episode) => styled(make("i"), { background: data.outcomes[episode.outcome][1] });
const isTraining = (episode) => episode.step !== undefined;

// Charts

for (const place of document.querySelectorAll("[data-group]")) {
  const figure = data.figures[place.dataset.group][place.dataset.index];
  // One task each, so that the page answers while they are drawn.
  setTimeout(() => Plotly.newPlot(place, figure.data, figure.layout, { responsive: true, displayModeBar: false }));
}

// Filters

const FILTERS = {
  source: ["All sources", (episode) => [episode.source]],
  dataset: ["All data sets", (episode) => [episode.data_source]],
  outcome: ["All outcomes", (episode) => [data.outcomes[episode.outcome][0]]],
  mode: ["All modes", (episode) => [episode.mode]],
  guidance: ["Any or no guidance", (episode) => episode.turns.flatMap((turn) => turn.guidance?.kind ?? [])],
  step: ["All steps", (episode) => (isTraining(episode) ? [`step ${episode.step}`] : [])],
};
const form = byId("filters");
for (const [name, [all, valuesOf]] of Object.entries(FILTERS)) {
  const values = [...new Set(data.episodes.flatMap(valuesOf))];
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const select = make("select", new Option(all, ""), values.map((value) => new Option(value, value)));
  if (values.length) form.append(Object.assign(select, { name, ariaLabel: name }));
}
for (const episode of data.episodes) {
  const turns = episode.turns.flatMap((turn) => [turn.text, turn.reply]);
  const given = (episode.given ?? []).flatMap((item) => [item.title, item.text]);
  episode.words = [episode.question, ...episode.golden_answers, ...turns, ...given].join("\n").toLowerCase();
}
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());

function filter() {
  const chosen = new FormData(form);
  const text = chosen.get("text").toLowerCase();
  const tests = Object.entries(FILTERS).filter(([name]) => chosen.get(name));
  const found = data.episodes.filter(
    (episode) =>
      episode.words.includes(text) && tests.every(([name, [, of]]) => of(episode).includes(chosen.get(name))),
  );
  byId("count").textContent = `${found.length} matching`;
  for (const id of ["episodes", "episode", "tree"]) byId(id).replaceChildren();
  list(found);
  byId("episodes").firstChild?.click();
}

function list(episodes) {
  for (const episode of episodes.slice(0, PAGE)) {
    const where = [episode.source, isTraining(episode) && `step ${episode.step}`].filter(Boolean).join(" · ");
    const button = make("button", episode.question, make("small", dot(episode), where));
    button.onclick = () => {
      for (const other of byId("episodes").children) other.ariaCurrent = String(other === button);
      showEpisode(episode);
      showTree(episode);
    };
    byId("episodes").append(button);
  }
  if (episodes.length > PAGE) {
    const more = make("button", make("small", "Show more"));
    more.onclick = () => (more.remove(), list(episodes.slice(PAGE)));
    byId("episodes").append(more);
  }
}

// One episode

function tokenKind(turn) {
  if (turn.guidance?.kind === "continue") return "dead-end";
  return turn.guidance?.kind === "stop" ? "untrained" : "trained";
}

function tokenStrip(episode) {
  const spans = episode.turns.flatMap((turn, index) => [
    [tokenKind(turn), turn.end - turn.start],
    ["context", (episode.turns[index + 1]?.start ?? episode.tokens) - turn.end],
  ]);
  spans.unshift(["context", episode.turns[0]?.start ?? episode.tokens]);
  const meanings = {
    trained: isTraining(episode) ? "trained on" : "written by the agent",
    "dead-end": "trained on, as a dead end",
    untrained: "overruled, not in the policy loss",
    context: isTraining(episode) ? "prompt and replies, masked" : "prompt and replies",
  };
  const key = Object.entries(meanings).map(([kind, meaning]) => {
    const count = spans.reduce((sum, [other, length]) => sum + (other === kind ? length : 0), 0);
    return count && make("span", make(`i.tokens.${kind}`), `${count} tokens ${meaning}`);
  });
  const bar = spans.map(([kind, length]) => styled(make(`span.${kind}`), { flexGrow: length }));
  return [make("div.strip", bar), make("p.key", key)];
}

function meters(step) {
  const bars = ["novelty", "effectiveness", "utility"].map((name) => {
    const bar = styled(make("span"), { width: `${100 * Math.min(step[name], 1)}%` });
    return make("span", name, make("span.meter", bar), make("b", step[name].toFixed(2)));
  });
  return make("div.meters", bars);
}

function showTurn(episode, turn, index) {
  const step = episode.steps.find((step) => step.turns.at(-1) === index && step.utility !== null);
  const head = make(
    "div",
    `Turn ${index + 1}`,
    make(turn.action === "malformed" ? "span.tag.bad" : "span.tag", turn.action),
    turn.complied === true && make("span.tag.good", "followed the guidance"),
    turn.complied === false && make("span.tag.bad", "ignored the guidance"),
    turn.guidance && make("span.tag.guidance", `guidance: ${[turn.guidance.kind, ...turn.guidance.ids].join(" ")}`),
    turn.truncated && make("span.tag", "cut to its budget"),
  );
  const reply = turn.reply && make("pre.context", turn.reply);
  const block = make("section.turn", head, make(`pre.${tokenKind(turn)}`, turn.text), reply, step && meters(step));
  block.tabIndex = 0;
  block.onmouseenter = block.onfocus = () => rewindTree(index);
  block.onmouseleave = block.onblur = () => rewindTree(Infinity);
  return block;
}

function showEpisode(episode) {
  const facts = {
    Answer: episode.prediction ?? `none (${episode.end.replaceAll("_", " ")})`,
    Gold: episode.golden_answers.slice(0, 5).join(" | "),
    F1: episode.f1.toFixed(2),
    ...(isTraining(episode) && { Reward: episode.reward.toFixed(2), Mode: episode.mode }),
  };
  const given = (episode.given ?? []).map((item) => `${item.title}: ${item.text}`).join("\n");
  const content = make(
    "div",
    make("h3", episode.question),
    make(
      "p.facts",
      make("b", dot(episode), data.outcomes[episode.outcome][0]),
      Object.entries(facts).map(([name, value]) => make("span", `${name} `, make("b", value))),
    ),
    tokenStrip(episode),
    given && make("section.turn", make("div", "In the prompt"), make("pre.context", given)),
    episode.turns.map((turn, index) => showTurn(episode, turn, index)),
  );
  byId("episode").replaceChildren(content);
  byId("episode").scrollTop = 0;
}

// The evidence tree

function showTree(episode) {
  const parts = [make("h3", "Evidence"), make("p", "Point at a turn to see the tree as it stood then.")];
  const nodes = new Map(); // by the id that the agent knew
  const turns = [[-1, { action: "given", shown: episode.given ?? [] }], ...episode.turns.entries()];
  for (const [index, turn] of turns.filter(([, turn]) => turn.shown.length)) {
    const roots = make("ul");
    if (turn.action !== "expand") {
      const heading = make("h4", index < 0 ? "In the prompt" : `Turn ${index + 1}: ${turn.argument}`);
      parts.push(heading, roots);
      heading.dataset.turn = index;
    }
    for (const item of turn.shown) {
      const node = treeNode(episode, item, index);
      const parent = nodes.get(item.parent);
      if (parent) {
        parent.firstChild.classList.add("opened");
        parent.append(make("ul", node));
      } else roots.append(node);
      if (item.number) nodes.set(item.number, node);
    }
  }
  if (parts.length === 2) parts[1].textContent = "The agent saw none.";
  byId("tree").replaceChildren(...parts);
}

function treeNode(episode, item, index) {
  const node = make(
    "li",
    make("span", item.number ? `[${item.number}] ${item.title}` : `¶ ${item.title}`),
    item.parent && make("span.tag", `turn ${index + 1}`),
    episode.supporting_ids.includes(item.corpus_id) && make("span.tag.good", "supporting"),
    !item.number && make("p", item.text.length < 160 ? item.text : `${item.text.slice(0, 159)}…`),
  );
  node.dataset.turn = index;
  return node;
}

function rewindTree(index) {
  for (const node of byId("tree").querySelectorAll("[data-turn]")) {
    node.classList.toggle("later", Number(node.dataset.turn) > index);
  }
}

filter();
