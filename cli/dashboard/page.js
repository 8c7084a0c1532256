// Draws what `rankwire status --json` prints. Users' text only ever becomes an element's text.

const POLL_MS = 1000;
const LATE_MS = 2500;
const MOST_LARGE_TILES = 32;
const MOST_MEDIUM_TILES = 200;
// A running worker's shade is at its end when its steps take this many times its group's median.
const FULL_LAG = 1.5;

// A worker is of the first kind that fits it. In a healthy step it waits too, but not for long.
const KINDS = [
  ['lost', '✕', 'lost', (w) => w.state === 'LOST'],
  ['completed', '✓', 'completed', (w) => w.state === 'COMPLETED'],
  ['breakpoint', '‖', 'at a breakpoint', (w) => w.at_breakpoint],
  ['blocking', '!', 'blocking', (w) => w.blocking],
  ['joining', '+', 'joining', (w) => w.state === 'UNINITED'],
  ['waiting', '…', 'waiting', (w) => w.waited > Math.max(1, 2 * w.step_time)],
  ['stalled', '?', 'stalled', (w) => w.state === 'STALLED'],
  ['slow', '▼', 'slow', (w) => w.slow],
  ['running', '', 'running', () => true],
].map(([name, sign, label, fits]) => ({name, sign, label, fits}));

const $ = (id) => document.getElementById(id);
const kindOf = (worker) => KINDS.find((kind) => kind.fits(worker));
const isGone = (worker) => worker.state === 'LOST' || worker.state === 'COMPLETED';
const count = (number) => number?.toLocaleString('en');

let workers = [];
let chosen = null;  // the worker that was clicked, as it was last seen
let stackRequest = null;

// It leaves equal text alone, so that a selection in it lasts.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

// Gives `parent` a child for each item, with children of the tags in `parts`, and reuses those that
// it has. `fill` gets the child and the item, and returns the text of each part.
function show(parent, items, tag, parts, fill) {
  while (parent.children.length > items.length) parent.lastChild.remove();
  const rows = [...parent.children];
  items.forEach((item, index) => {
    const row = rows[index] ?? parent.appendChild(document.createElement(tag));
    if (!row.firstChild) row.append(...parts.map((part) => document.createElement(part)));
    fill(row, item).forEach((text, part) => setText(row.children[part], String(text)));
  });
}

function showPairs(parent, pairs) {
  const known = Object.entries(pairs).filter(([, value]) => value != null);
  show(parent, known, 'div', ['dt', 'dd'], (_, pair) => pair);
}

function duration(seconds) {
  if (seconds == null) return null;
  if (seconds < 0.9995) return `${Number((seconds * 1000).toPrecision(seconds < 0.1 ? 2 : 3))} ms`;
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

function median(values) {
  const known = values.filter((value) => value != null).sort((a, b) => a - b);
  return known[(known.length - 1) >> 1];
}

function caption(worker, kind) {
  if (kind.name === 'waiting') return `waiting ${duration(worker.waited)}`;
  const timed = worker.step_time != null && (kind.name === 'running' || kind.name === 'slow');
  return timed ? `${duration(worker.step_time)} a step` : kind.label;
}

function showGrid() {
  const usual = new Map();
  for (const group of new Set(workers.map((w) => w.group))) {
    usual.set(group, median(workers.filter((w) => w.group === group).map((w) => w.step_time)));
  }
  const size = workers.length;
  $('grid').className = size <= MOST_LARGE_TILES ? 'large' :
      size <= MOST_MEDIUM_TILES                  ? 'medium' :
                                                   'small';
  show($('grid'), workers, 'button', ['b', 'i', 'span', 'span'], (tile, worker) => {
    const kind = kindOf(worker);
    const lag = (worker.step_time / usual.get(worker.group) - 1) / (FULL_LAG - 1) || 0;
    tile.className = `tile ${kind.name}`;
    tile.style.setProperty('--lag', Math.min(Math.max(lag, 0), 1).toFixed(1));
    tile.title = tile.ariaLabel = `${describe(worker)}: ${kind.label}`;
    tile.ariaPressed = worker === chosen;
    tile.onclick = () => choose(worker);
    return [worker.rank ?? '–', kind.sign, worker.name ?? '–', caption(worker, kind)];
  });
  const kinds = workers.map(kindOf);
  show($('legend'), [...KINDS].reverse(), 'li', ['span', 'span'], (row, kind) => {
    row.firstChild.className = `tile ${kind.name}`;
    const number = kinds.filter((each) => each === kind).length;
    const label =
        kind.name === 'running' ? `running, 1 to ${FULL_LAG} × the median step` : kind.label;
    return [kind.sign, number > 0 ? `${count(number)} ${label}` : label];
  });
}

function describe({name, rank}) {
  return name == null ? `rank ${rank}` : rank == null ? name : `${name} (rank ${rank})`;
}

function showChosen() {
  const w = chosen;
  const kind = kindOf(w);
  const present = workers.includes(w);
  const ordinary = kind.name.toUpperCase() === w.state;
  setText($('worker-name'), describe(w));
  showPairs($('details'), !present ? {State: 'no longer in the job'} : {
    State: ordinary ? w.state : `${w.state}, ${kind.label}`,
    Cause: w.cause,
    Group: w.group && `${w.group}${w.group_rank == null ? '' : `, rank ${w.group_rank}`}`,
    Address: w.port && (w.ip.includes(':') ? `[${w.ip}]:${w.port}` : `${w.ip}:${w.port}`),
    Heartbeat: w.heartbeat_age == null ? null : `${duration(w.heartbeat_age)} ago`,
    Progress: count(w.progress),
    Step: w.step_time == null ?
        null :
        `${duration(w.step_time)}, of which it waits ${Math.round(100 * w.wait_share)}%`,
    'Waits in': w.waits_in && `${w.waits_in}, for ${duration(w.waited)}`,
  });
}

function showJob(job) {
  workers = [...job.workers, ...job.candidates];
  if (chosen) {
    // A replacement has the name of the lost worker, and a regroup changes ranks.
    const same =
        workers.filter((w) => (chosen.name ? w.name === chosen.name : w.rank === chosen.rank));
    chosen = same.find((w) => isGone(w) === isGone(chosen)) ?? same[0] ?? chosen;
    showChosen();
  }
  document.title = `${job.verdict.length > 0 ? '(!) ' : ''}${job.job} – Rankwire`;
  setText(
      $('job'), job.tenant && job.tenant !== 'default' ? `${job.tenant} / ${job.job}` : job.job);
  const live = workers.filter((w) => !isGone(w));
  showPairs($('totals'), {
    Workers: count(live.length),
    Generation: count(job.generation),
    Progress: count(median(live.map((w) => w.progress))),
    'Median step': duration(median(live.map((w) => w.step_time))),
  });
  const lost = workers.filter((w) => w.state === 'LOST').length;
  const otherwise = lost > 0 ? `${count(lost)} of the workers ${lost === 1 ? 'is' : 'are'} lost.` :
      job.generation === 0 ? 'The job has not formed yet.' :
                             'No worker is holding the job up.';
  const stuck = workers.some((w) => w.blocking);
  $('verdict').className = stuck ? 'stuck' : job.verdict.length + lost > 0 ? 'warning' : '';
  show(
      $('verdict'), job.verdict.length > 0 ? job.verdict : [otherwise], 'li', ['span'],
      (_, text) => [text]);
  show($('events'), [...job.events].reverse(), 'li', ['span', 'span'], (row, event) => {
    row.className = event.kind;
    return [`${duration(Math.max(event.age, 1))} ago`, event.text];
  });
  showGrid();
}

// Gives the body of a success, and otherwise throws what there is to say.
async function ask(path, signal) {
  let response, body;
  try {
    response = await fetch(path, {signal});
    body = await response.text();
  } catch {
    throw new Error('`rankwire dashboard` does not answer: check that it still runs');
  }
  if (!response.ok) throw new Error(body || response.statusText, {cause: response.status});
  return body;
}

async function showStack() {
  stackRequest?.abort();
  const {signal} = (stackRequest = new AbortController());
  const {name} = chosen;
  const live = name != null && !isGone(chosen);
  $('stack-heading').hidden = false;
  setText($('stack'), live ? 'Asking…' : 'It has no process to ask.');
  if (!live) return;
  const path = `stack?worker=${encodeURIComponent(name)}`;
  const text = await ask(path, signal).catch((error) => `No stack: ${error.message}`);
  if (!signal.aborted) setText($('stack'), text);
}

function choose(worker) {
  chosen = worker;
  showChosen();
  showGrid();
  showStack();
}

function showProblem(text) {
  $('problem').hidden = !text;
  setText($('problem'), text);
}

async function poll() {
  const late = setTimeout(() => {
    if ($('problem').hidden) showProblem('The coordinator does not answer. Still trying.');
  }, LATE_MS);
  try {
    showJob(JSON.parse(await ask('status')));
    showProblem('');
  } catch (error) {
    const what = {
      404: 'The job is gone',
      502: 'The job is gone, or its coordinator does not answer'
    };
    showProblem(`${what[error.cause] ?? 'No status'}. Still trying. (${error.message})`);
  }
  clearTimeout(late);
  setTimeout(poll, POLL_MS);
}

$('again').onclick = showStack;
poll();
