// It only shows what Python has computed. Every text enters the page as text, never as HTML.
const $ = (id) => document.getElementById(id);
const data = JSON.parse($("data").textContent);
const fixed = (x, digits = 2) => x.toFixed(digits).replace(/^-(?=[0.]*$)/, "").replace("-", "−");
// Every number is shown by this. One that is small but not 0 gets two significant digits.
function precise(x, digits = 3) {
  if (x === 0 || Math.abs(x) >= 10 ** (1 - digits)) return fixed(x, digits);
  return (Math.abs(x) < 1e-5 ? x.toExponential(1) : x.toPrecision(2)).replaceAll("-", "−");
}

// The fewest decimals with which different numbers look different.
function digitsFor(numbers, fewest) {
  let digits = fewest;
  while (digits < 7 && new Set(numbers.map((x) => fixed(x, digits))).size < new Set(numbers).size) digits++;
  return digits;
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

// Buttons of which one is pressed. Tab reaches that one, and the arrow keys move among them.
function oneOf(buttons, first, choose) {
  const press = (chosen) => {
    buttons.forEach((button, i) => {
      button.setAttribute("aria-pressed", i === chosen);
      button.tabIndex = i === chosen ? 0 : -1;
    });
    choose(chosen);
  };
  buttons.forEach((button, i) => {
    button.onclick = () => press(i);
    button.onkeydown = (event) => {
      const next = i + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? NaN);
      if (!buttons[next]) return;
      event.preventDefault();
      buttons[next].focus();
      press(next);
    };
  });
  if (buttons.length) press(first);
  return buttons;
}

function modelButtons(id, show) {
  const buttons = data.models.map((model) => make("button", "", model.name));
  oneOf(buttons, 0, (i) => show(data.models[i]));
  if (buttons.length > 1) $(id).append(...buttons);
}

// ---- 1. Change one word. Python counts characters where JavaScript counts their halves.

const letters = [...data.summary];
const part = (start, end) => letters.slice(start, end).join("");
const KINDS = { true: "the true word", mistake: "a plausible mistake", "runner-up": "a runner-up", document: "from the document", mask: "a mask" };
const [firstPlace, firstChoice] = data.opening;
let kind = data.words[firstPlace].choices[firstChoice].kind;

// A stretch of a line, with its highlights.
function stretch({ text, marks }, start, end) {
  const edges = [start, ...marks.flat().map((edge) => Math.max(start, Math.min(end, edge))), end];
  const pieces = edges.slice(1).map((edge, i) => [...text].slice(edges[i], edge).join(""));
  return pieces.map((piece, i) => (piece && i % 2 ? make("mark", "", piece) : piece));
}

function titledLine(title, line, start, choice) {
  const end = start + [...choice.text].length;
  const given = make("span", "given", ...stretch(line, 0, start));
  const forced = make("span", `forced ${choice.kind}`, ...stretch(line, start, end));
  const written = make("dd", "written", given, forced, ...stretch(line, end, Infinity));
  written.dir = "auto";
  return [make("dt", "", title), written];
}

function showOutcomes(place, n) {
  const { start, choices } = data.words[place];
  const cards = data.models.map((model) => {
    const { changed, usual } = model.changes[place][n];
    const lines = make("dl", "", ...titledLine("Without the mistake", usual, start, choices[0]));
    if (n) lines.prepend(...titledLine("With the mistake", changed, start, choices[n]));
    return make("div", "card", make("h3", "", model.name), lines);
  });
  $("outcomes").replaceChildren(...cards);
}

function showChoices(place) {
  const choices = data.words[place].choices;
  const buttons = choices.map((choice) => make("button", "", choice.text, make("small", "", KINDS[choice.kind])));
  $("choices").replaceChildren(...buttons);
  const alike = choices.findIndex((choice) => choice.kind === kind);
  oneOf(buttons, alike >= 0 ? alike : 1, (n) => {
    kind = choices[n].kind;
    showOutcomes(place, n);
  });
}

const wordButtons = data.words.map((word, place) => {
  const button = make("button", "", part(word.start, word.end));
  $("words").append(part(data.words[place - 1]?.end ?? 0, word.start), button);
  return button;
});
$("words").append(part(data.words.at(-1)?.end ?? 0));
oneOf(wordButtons, firstPlace, showChoices);
$("models").append(...data.models.flatMap((model) => [make("dt", "", model.name), make("dd", "", model.about)]));
$("document").textContent = data.document;
$("source").open = data.document.length < 600;
$("limits").textContent = data.limits.join(" ");

// ---- 2. The two views.

function showPosition(token) {
  $("bars-title").textContent = `The likeliest next tokens. The right one is “${token.label}”`;
  const bars = token.bars.toSorted((a, b) => b.p + b.q - a.p - a.q);
  $("bars").replaceChildren(...bars.flatMap((one) => [
    make(one.id === token.id ? "b" : "span", "name", one.name),
    ...["p", "q"].flatMap((view) => {
      const bar = make("div", `bar ${view}`);
      bar.style.width = `${100 * one[view]}%`;
      // Near 100%, p and q may differ only in their later decimals.
      const digits = digitsFor([100 * one.p, 100 * one.q], 1);
      const percent = one[view] < 0.01 ? precise(100 * one[view], 1) : fixed(100 * one[view], digits);
      return [bar, make("span", `chance ${view}`, `${view} ${percent}%`)];
    }),
  ]));
  const nll = (token.nll_p + token.nll_q) / 2;
  const equations = {
    "Eq. 3 asks both views for the right token. The negative log-likelihood is 0 for a model that is sure of it.":
      `NLL = ½ (−log p − log q) = ½ (${precise(token.nll_p)} + ${precise(token.nll_q)}) = ${precise(nll)}`,
    "Eq. 4 asks them to agree, about every token that could come next. The KL divergence is 0 if they do.":
      `KL = ½ Σ (p − q)(log p − log q) = ${precise(token.kl)}`,
    "Eq. 5 adds the two, with the weight α. Training makes this smaller.":
      `L = NLL + α KL = ${precise(nll)} + ${data.alpha} × ${precise(token.kl)} = ${precise(nll + data.alpha * token.kl)}`,
  };
  $("equations").replaceChildren(...Object.entries(equations).flatMap(([why, sum]) => [make("dt", "", why), make("dd", "", sum)]));
}

// One scale for all the models, so that their shades compare.
const darkest = Math.max(1e-9, ...data.models.flatMap((model) => model.tokens.map((token) => token.kl)));
let position;

modelButtons("view-models", ({ tokens, loss }) => {
  const buttons = tokens.map((token) => {
    const masked = make("span", token.masked === token.true ? "q" : "q hidden", token.masked);
    const button = make("button", "", make("span", "p", token.true), masked, make("span", "label", token.label), make("span", "kl", precise(token.kl)));
    button.style.setProperty("--share", 0.8 * Math.sqrt(token.kl / darkest));
    return button;
  });
  $("positions").replaceChildren(...buttons);
  const worst = tokens.reduce((best, token, i) => (token.kl > tokens[best].kl ? i : best), 0);
  oneOf(buttons, position < tokens.length ? position : worst, (i) => showPosition(tokens[(position = i)]));
  $("positions").scrollTop = buttons[position].offsetTop - buttons[position].offsetHeight / 2;
  $("means").textContent = `Over all positions, L = ${precise(loss.nll)} + ${data.alpha} × ${precise(loss.kl)} = ${precise(loss.loss)}. `
    + "That is without the dropout and the label smoothing that training adds. A model that was not trained on masks has never seen one, so its KL may be large.";
});

// ---- 3. The search.

function row(fate, start, word, score, verdict, ...reason) {
  const text = make("td", "", start, make("b", "", word === " " ? "␣" : word), ...reason);
  return make("tr", fate, text, make("td", "", score), make("td", "", verdict));
}

const shortened = (text) => (text.length > 90 ? `…${text.slice(-80).replace(/^\S*(?=\s)/, "")}` : text);

function showStep({ steps, search }, number) {
  // Replay the steps up to this one, to find the texts of its beams and of the pool.
  let beams = [""];
  let before;
  let pool = [];
  for (const { candidates } of steps.slice(0, number)) {
    before = beams;
    const textOf = (one) => before[one.beam] + one.word;
    const finished = candidates.filter((one) => one.fate === "pool").map((one) => [textOf(one), one.pool_score]);
    pool = [...pool, ...finished].sort((a, b) => b[1] - a[1]).slice(0, search.beam_size);
    beams = candidates.filter((one) => one.fate === "beam").map(textOf);
  }

  const { candidates, notes } = steps[number - 1];
  const digits = digitsFor(candidates.map((one) => one.score), 2);
  $("candidates").replaceChildren(...candidates.map((one) => {
    const reason = make("small", "", one.reason);
    return row(one.fate, shortened(before[one.beam]), one.word, precise(one.score, digits), one.fate, reason);
  }));
  const poolDigits = digitsFor(pool.map(([, score]) => score), 2);
  const isLast = number === steps.length;
  $("pool").replaceChildren(...pool.map(([text, score], i) => row("pool", text, "", precise(score, poolDigits), isLast && !i ? "result" : "")));
  if (!pool.length) $("pool").append(make("tr", "dropped", make("td", "", "No summary has finished yet.")));
  $("notes").replaceChildren(...notes.map((note) => make("li", "", note)));
  $("step").value = number;
  $("step-name").textContent = `Step ${number} of ${steps.length}`;
}

modelButtons("search-models", (model) => {
  const { steps, search } = model;
  let now;
  const stepsWhere = (holds) => steps.flatMap((step, i) => (holds(step) ? [i + 1] : []));
  const overtakings = stepsWhere((step) => step.has_new_leader);
  const bans = stepsWhere((step) => step.candidates.some((one) => one.fate === "banned"));
  // A button that leads nowhere is off.
  const jumpButton = (id, numbers, what) => {
    const others = numbers.filter((number) => number !== now);
    $(id).onclick = () => go(others.find((number) => number > now) ?? others[0]);
    $(id).disabled = !others.length;
    $(id).textContent = others.length ? `Next ${what}` : numbers.length ? `No other ${what}` : `No ${what}`;
  };
  const go = (number) => {
    now = Math.max(1, Math.min(steps.length, number));
    showStep(model, now);
    jumpButton("next-leader", overtakings, "overtaking");
    jumpButton("next-ban", bans, "banned word");
    $("back").disabled = now === 1;
    $("forward").disabled = now === steps.length;
  };
  $("step").max = steps.length;
  $("step").oninput = () => go(Number($("step").value));
  $("back").onclick = () => go(now - 1);
  $("forward").onclick = () => go(now + 1);
  window.onpageshow = () => go(now); // after Back, a browser may have moved the slider by itself
  $("rules").textContent = `This search keeps ${search.beam_size} beam${search.beam_size > 1 ? "s" : ""}. A score is the sum of the tokens' `
    + "log-probabilities, so nearer 0 is better. </s> ends a summary. In the pool, a score is divided by the length"
    + `${search.length_penalty === 1 ? "" : ` to the power ${search.length_penalty}`}, or the shortest would win.`
    + (search.no_repeat_ngram ? ` A word is banned if it would repeat a run of ${search.no_repeat_ngram} tokens.` : "")
    + (search.min_len ? ` </s> is banned until a summary has ${search.min_len} tokens, which is this model's shortest.` : "");
  go(model.first_shown);
});
