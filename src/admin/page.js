// Callers choose some of the names shown here, so text only ever becomes a text node.
"use strict";

function element(tag, children, className = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function format(key, value) {
  if (typeof value === "boolean") return value ? "yes" : "";
  if (typeof value !== "number") return String(value ?? "").replace(/[\p{Cc}\p{Cf}]/gu, (code) => `\\u{${code.codePointAt(0).toString(16)}}`);
  if (key.toLowerCase().endsWith("bytes")) return value < 2 ** 20 ? `${Math.ceil(value / 1024)} KiB` : `${(value / 2 ** 20).toFixed(1)} MiB`;
  return key.endsWith("Seconds") ? `${value.toFixed(1)} s` : value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : 1 });
}

function table(title, rows, columns) {
  if (!rows?.length) return [];
  const keys = Object.keys(columns).filter((key) => rows.some((row) => row[key] !== null));
  const align = (key) => (rows.some((row) => typeof row[key] === "number") ? "number" : "");
  const style = (key, value) => (["state", "verification"].includes(key) && !["live", "up", "equal"].includes(value) ? "bad" : String(value).length > 50 ? "long" : align(key));
  const head = element("tr", keys.map((key) => element("th", [columns[key]], align(key))));
  const body = rows.map((row) => element("tr", keys.map((key) => element("td", [format(key, row[key])], style(key, row[key])))));
  return [element("h2", [title]), element("table", [head, ...body])];
}

function showSaving({ saving, observed }) {
  const percent = Math.round(observed?.savedWorkPercent ?? saving.savedPercent);
  const work = [`${Math.abs(percent)}%`, `${percent < 0 ? "added to" : "saved of"} the apiserver's work${observed ? ", if it cached" : ", by the model"}`];
  const counts = [
    [format("", saving.watchesServed), `watches served from ${format("", saving.watchesUpstream)}`],
    [format("", saving.eventsSent), `events sent, for ${format("", saving.eventsReceived)} received`],
    [format("bytes", saving.bytesSent), `sent, for ${format("bytes", saving.bytesReceived)} received`],
  ];
  const figures = observed ? [work] : [...counts, work];
  document.querySelector("#saving").replaceChildren(...figures.map(([figure, label]) => element("div", [element("b", [figure]), label])));
}

function stillForwarded({ forwarded }) {
  const biggest = forwarded.filter((row, at) => at < 2 || row.remedy).slice(0, 4);
  return biggest.map((row) => ({ ...row, user: row.user.replace("system:serviceaccount:", "") }));
}

function show(status) {
  document.title = `kube-levee on ${format("", status.name)}`;
  document.querySelector("h1").replaceChildren(document.title);
  showSaving(status);
  const count = (outcome) => status.requests.filter((row) => row.outcome === outcome).reduce((sum, row) => sum + row.count, 0);
  const absorbable = status.observed?.absorbable ?? 0;
  const totals = [
    ["hit", status.observed ? "would be absorbed" : "absorbed", count("hit") + count("collapsed") + absorbable],
    ["forwarded", "forwarded", count("forwarded") - absorbable],
    ["shed", "shed or refused", count("shed") + count("refused")],
  ];
  const all = Math.max(1, totals.reduce((sum, total) => sum + total[2], 0));
  const memory = format("Bytes", status.residentBytes);
  document.querySelector("#summary").replaceChildren(`${status.version} · ${status.state} · ${status.connections} connections · ${memory}`);
  document.querySelector("#totals").replaceChildren(...totals.map(([outcome, label, value]) => {
    const figure = element("b", [format("", value)]);
    figure.style.color = `var(--${outcome})`;
    return element("div", [figure, `${label} (${Math.round((100 * value) / all)}%)`]);
  }));
  document.querySelector("#bar").replaceChildren(...totals.map(([outcome, , value]) => {
    const part = element("div", []);
    Object.assign(part.style, { flexGrow: value, background: `var(--${outcome})` });
    return part;
  }));
  const { problem, needsRestart } = status.config;
  const notices = [
    [status.switchedOff, "Switched off: every request is forwarded. `kube-levee on` undoes that.", "bad"],
    [problem, `The config file is not in force: ${format("", problem)}`, "bad"],
    [needsRestart.length, `These keys have changed, and need a restart: ${needsRestart.join(", ")}`, "bad"],
  ];
  const rates = { hits: "Hits/s", forwarded: "Forwarded/s", shed: "Shed/s", bytes: "Bytes/s" };
  document.querySelector("main").replaceChildren(
    ...notices.filter(([applies]) => applies).map(([, text, style]) => element("p", [text], style)),
    ...table("The apiserver's work, by account", status.observed ? [] : status.saving.accounts.slice(0, 5), {
      user: "User", absorbedSeconds: "Absorbed", forwardedSeconds: "Forwarded",
    }),
    ...table("Still forwarded", status.observed ? [] : stillForwarded(status.saving), {
      user: "User", verb: "Verb", resource: "Resource", workSeconds: "Work", explanation: "Why", remedy: "To absorb it",
    }),
    ...table("Most repeated reads", status.observed?.reads, {
      user: "User", verb: "Verb", resource: "Resource", requests: "Requests", absorbable: "Absorbable", workSeconds: "Work", savedWorkSeconds: "Saved",
    }),
    ...table("Busiest in the last minute", status.top.rows, { user: "User", userAgent: "User-Agent", verb: "Verb", resource: "Resource", ...rates }),
    ...table("Rules", status.rules, { name: "Rule", effect: "Effect", dryRun: "Dry run", matched: "Matched", changed: "Changed, or would have" }),
    ...table("Mirrors", status.mirrors, {
      resource: "Resource", encoding: "Encoding", state: "State", objects: "Objects", storeBytes: "Size",
      watchers: "Watchers", feeds: "Selectors", stalenessSeconds: "Staleness",
      verification: "Last verification", verificationAgeSeconds: "Its age", differingObject: "Differing object", problem: "Problem",
    }),
    ...table("Busiest nodes", status.top.nodes, { node: "Node", ...rates }),
    ...table("Heaviest clients", status.clients, { name: "Client", requests: "Requests", forwarded: "Forwarded", shed: "Shed", watches: "Watches" }),
    ...table("Why requests were not absorbed", status.requests.filter((row) => row.reason), { outcome: "Outcome", reason: "Reason", explanation: "Meaning", count: "Requests" }),
    ...table("Apiservers", status.upstreams, { name: "Address", state: "State", inFlight: "In use", problem: "Problem" }),
  );
}

async function refresh() {
  try {
    show(await (await fetch("status")).json());
  } catch {
    document.querySelector("#summary").replaceChildren(element("span", ["The proxy does not answer. These figures are old."], "bad"));
  }
  setTimeout(refresh, 2000);
}

refresh();
