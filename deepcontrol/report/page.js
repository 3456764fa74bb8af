"use strict";
const data = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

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
  const values = [...new Set(data.episodes.flatMap(valuesOf))].filter(Boolean);
  values.sort((a, b) => a.localeCompare(b, "en", { numeric: true }));
  const select = make("select", new Option(all, ""), values.map((value) => new Option(value, value)));
  if (values.length) form.append(Object.assign(select, { name, ariaLabel: name }));
}

const fold = (text) => text.normalize("NFKC").toLowerCase();
for (const episode of data.episodes) {
  const turns = episode.turns.flatMap((turn) => [turn.text, turn.reply]);
  const given = (episode.given ?? []).flatMap((item) => [item.title, item.text]);
  episode.asked = fold(episode.question);
  episode.words = fold([episode.question, ...episode.golden_answers, ...turns, ...given].join("\n"));
}

// Returns the episodes that pass the filters and hold every word. Matches in the question come first.
function matching() {
  const chosen = new FormData(form);
  const words = fold(chosen.get("text")).split(/\s+/).filter(Boolean);
  const tests = Object.entries(FILTERS).filter(([name]) => chosen.get(name));
  const rank = (episode) => [...words, words.join(" ")].filter((word) => episode.asked.includes(word)).length;
  return data.episodes
    .filter((episode) => words.every((word) => episode.words.includes(word)))
    .filter((episode) => tests.every(([name, [, of]]) => of(episode).includes(chosen.get(name))))
    .sort((a, b) => rank(b) - rank(a));
}

// The list is one tab stop, and the arrow keys move within it.

const listbox = byId("episodes");
let listed = [];
let current = -1;

function list(address) {
  listed = matching();
  byId("count").textContent = `${listed.length} matching`;
  const options = listed.map((episode, index) => {
    const where = [episode.source, isTraining(episode) && `step ${episode.step}`].filter(Boolean).join(" · ");
    const option = make("div", episode.question, make("small", dot(episode), where));
    const onclick = () => {
      select(index);
      saveAddress();
      byId("episode").querySelector("h3").scrollIntoView({ block: "nearest" });
    };
    return Object.assign(option, { id: `option-${index}`, role: "option", ariaSelected: "false", onclick });
  });
  listbox.replaceChildren(...options);
  select(address ? listed.findIndex((episode) => episode.address === address) : 0);
}

function select(index) {
  listbox.querySelector("[aria-selected=true]")?.setAttribute("aria-selected", "false");
  const [episode, option] = [listed[index], listbox.children[index]];
  current = episode ? index : -1;
  if (!episode) {
    listbox.removeAttribute("aria-activedescendant");
    byId("episode").replaceChildren(index < 0 ? "The linked episode is not in this page." : "No episode matches.");
    byId("tree").replaceChildren();
    return;
  }
  option.ariaSelected = "true";
  listbox.setAttribute("aria-activedescendant", option.id);
  // Only the list scrolls here; scrollIntoView would move the page too.
  const lowest = option.offsetTop + option.offsetHeight - listbox.clientHeight;
  listbox.scrollTop = Math.min(Math.max(listbox.scrollTop, lowest), option.offsetTop);
  showEpisode(episode);
  showTree(episode);
}

listbox.addEventListener("keydown", (event) => {
  const moves = { ArrowDown: 1, ArrowUp: -1, PageDown: 10, PageUp: -10, End: Infinity, Home: -Infinity };
  if (event.key === "Enter") byId("episode").focus();
  if (!(event.key in moves)) return;
  event.preventDefault();
  select(Math.max(0, Math.min(current + moves[event.key], listed.length - 1)));
  saveAddress();
});
byId("episode").addEventListener("keydown", (event) => event.key === "Escape" && listbox.focus());

// The address holds the filters and the episode, so a reload or a link shows the same view.

function saveAddress() {
  const state = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  if (listed[current]) state.set("episode", listed[current].address);
  history.replaceState(null, "", `#${state}`);
}

function loadAddress() {
  const state = new URLSearchParams(location.hash.slice(1));
  for (const field of form.elements) {
    field.value = state.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.value = "";
  }
  list(state.get("episode"));
  if (location.hash.includes("=")) byId("trajectories").scrollIntoView();
}

form.addEventListener("input", () => (list(), saveAddress()));
form.addEventListener("submit", (event) => (event.preventDefault(), listbox.focus()));
addEventListener("hashchange", loadAddress);
for (const link of document.querySelectorAll("nav a")) {
  // Following the link would replace the filters in the address.
  link.addEventListener("click", (event) => {
    event.preventDefault();
    const section = Object.assign(document.querySelector(link.hash), { tabIndex: -1 });
    section.focus({ preventScroll: true });
    section.scrollIntoView();
  });
}

// One episode

function tokenStrip(episode) {
  const spans = episode.turns.flatMap((turn, index) => [
    [turn.use, turn.end - turn.start],
    ["context", (episode.turns[index + 1]?.start ?? episode.tokens) - turn.end],
  ]);
  spans.unshift(["context", episode.turns[0]?.start ?? episode.tokens]);
  const meanings = {
    written: "written by the agent",
    trained: "trained on",
    dropped: "overruled, and dropped before training",
    "dead-end": "overruled, and trained on as a dead end",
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

const named = (guidance) => [guidance.kind, ...guidance.ids].join(" ");

// A turn's heading says how it met the previous turn's guidance. New guidance stands beside its reply.
function showTurn(episode, turn, index) {
  const earlier = episode.turns[index - 1]?.guidance;
  const verdict = earlier && `“${named(earlier)}” from turn ${index}`;
  const step = episode.steps.find((step) => step.turns.at(-1) === index && step.utility !== null);
  const action = turn.action === "tool" ? `tool: ${turn.argument}` : turn.action;
  const head = make(
    "div",
    `Turn ${index + 1}`,
    make(turn.action === "malformed" ? "span.tag.bad" : "span.tag", action),
    verdict && turn.complied === true && make("span.tag.good", `followed ${verdict}`),
    verdict && turn.complied === false && make("span.tag.bad", `ignored ${verdict}`),
  );
  const notes = [
    turn.truncated && make("span.tag", "reply cut to its budget"),
    turn.guidance && turn.guidance.kind !== "expand" && make("span.tag", "overruled"),
    turn.guidance && turn.reply && make("span.tag.guidance", `guidance for turn ${index + 2}: ${named(turn.guidance)}`),
  ].filter(Boolean);
  const foot = notes.length && make("div.notes", notes);
  const reply = turn.reply && make("pre.context", turn.reply);
  const block = make("section.turn", head, make(`pre.${turn.use}`, turn.text), reply, foot, step && meters(step));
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
  const href = `#${new URLSearchParams({ episode: episode.address })}`;
  const content = make(
    "div",
    make("h3", episode.question),
    make(
      "p.facts",
      make("b", dot(episode), data.outcomes[episode.outcome][0]),
      Object.entries(facts).map(([name, value]) => make("span", `${name} `, make("b", value))),
      Object.assign(make("a", "Link to this episode"), { href }),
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
  const parts = [make("h3", "Evidence"), make("p", "Point at a turn, or tab to it, to see the tree as it stood then.")];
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
    (item.corpus_id || !item.number) && make("p", item.text.length < 160 ? item.text : `${item.text.slice(0, 159)}…`),
  );
  node.dataset.turn = index;
  return node;
}

function rewindTree(index) {
  for (const node of byId("tree").querySelectorAll("[data-turn]")) {
    node.classList.toggle("later", Number(node.dataset.turn) > index);
  }
}

loadAddress();
