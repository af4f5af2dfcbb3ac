"""The report's styles. Every selector starts at `.pipestats`, so that none leaks to a notebook."""

_LIGHT = """
--paper:#fcfcfb; --card:#fff; --ink:#1c2128; --soft:#5b6470; --line:#dfe2e6; --plain:#7d9cc4;
--hot:#b8480a; --hot-fill:#ec7a32; --hot-wash:#fff1e6; --bad:#c0262d; --bad-wash:#fdecec;
--good:#1a7545; --wait:#d3d8de;
"""
_DARK = """
--paper:#14171c; --card:#1c2027; --ink:#e6e9ed; --soft:#9aa4b1; --line:#323944; --plain:#5f83b3;
--hot:#ffa463; --hot-fill:#e8803a; --hot-wash:#35251a; --bad:#ff8585; --bad-wash:#3a1e21;
--good:#63d197; --wait:#414a57;
"""
_COLOURS = ("#5b8fd6", "#3aa99f", "#9a7fd1", "#86ad4b", "#d078ad", "#b5a04a")
HUES = len(_COLOURS)

_RULES = """
* {box-sizing:border-box}
h1 {font-size:24px; line-height:1.3; font-weight:650; margin:8px 0 18px; color:inherit}
h2 {font-size:16px; font-weight:650; margin:30px 0 2px; color:inherit}
p {margin:0 0 10px}
ul {margin:14px 0 0; padding-left:20px}
li {margin:3px 0}
pre {font:12px/1.5 ui-monospace,monospace; margin:8px 0 0; overflow-x:auto; color:inherit;
  background:none}
svg {display:block; max-width:none}
svg text {fill:var(--ink); font-size:12px}
svg text.ps-note {fill:var(--soft); font-size:11px}
table {border-collapse:collapse; width:100%; margin:0; table-layout:auto; font-size:13px;
  font-variant-numeric:tabular-nums; color:inherit}
table tr {background:none}
table th {color:var(--soft); font-weight:500; text-align:right; padding:6px 10px;
  white-space:nowrap}
table td {border-top:1px solid var(--line); text-align:right; padding:5px 10px; white-space:nowrap}
table th:first-child {text-align:left}
table td:first-child {text-align:left}
table svg {display:inline-block; vertical-align:middle}
table tr.ps-hot {background:var(--hot-wash); --plain:var(--hot-fill)}
table tr.ps-hot td:first-child {color:var(--hot); font-weight:650}
table tr.ps-more td {border-top:none; padding-top:0; color:var(--soft)}
h3 {font-size:13px; font-weight:650; margin:12px 0 4px; color:inherit}
.ps-fields td {padding:4px 7px}
.ps-fields th {padding:6px 7px}
.ps-fields .ps-name {max-width:150px}
.ps-source tr td {border-top:none; padding:1px 10px}
.ps-source tr > :last-child {text-align:left; width:100%}
.ps-source code {font:12px/1.5 ui-monospace,monospace; white-space:pre; color:inherit;
  background:none}
.ps-labels {display:block; font-size:11px; color:var(--soft)}
.ps-note {color:var(--soft); font-size:13px}
.ps-top {display:flex; flex-wrap:wrap; gap:8px; justify-content:space-between; align-items:center}
.ps-verdict {font-size:12px; font-weight:700; letter-spacing:.06em; text-transform:uppercase;
  border:1.5px solid; border-radius:99px; padding:2px 11px; color:var(--soft)}
.ps-input-bound {color:var(--hot)}
.ps-consumer-bound, .ps-idle {color:var(--good)}
.ps-stalled {color:var(--bad)}
.ps-figures {display:flex; flex-wrap:wrap; gap:10px}
.ps-figure {flex:1 1 auto; min-width:130px; padding:9px 14px; background:var(--card);
  border:1px solid var(--line); border-radius:8px}
.ps-figure b {display:block; font-size:19px; font-weight:650}
.ps-scroll {overflow-x:auto; background:var(--card); border:1px solid var(--line);
  border-radius:8px}
.ps-scroll > svg {margin:14px auto}
.ps-alarm {background:var(--bad-wash); border-left:3px solid var(--bad); border-radius:4px;
  padding:9px 14px; margin:8px 0}
.ps-name {display:inline-block; max-width:340px; overflow:hidden; text-overflow:ellipsis;
  vertical-align:bottom}
.ps-node rect {fill:var(--card); stroke:var(--plain)}
.ps-node text:first-of-type {font-weight:600}
.ps-node.ps-hot rect {fill:var(--hot-wash); stroke:var(--hot-fill); stroke-width:2}
.ps-node.ps-hot text {fill:var(--hot)}
.ps-node.ps-bad rect {fill:var(--bad-wash); stroke:var(--bad); stroke-width:2}
.ps-node.ps-bad text {fill:var(--bad)}
.ps-node.ps-loop rect {stroke:var(--soft); stroke-dasharray:4 3}
.ps-edge {fill:none; stroke:var(--plain); opacity:.6}
.ps-edge.ps-hot {stroke:var(--hot-fill); opacity:.85}
.ps-bar {fill:var(--plain)}
.ps-track {fill:var(--line); opacity:.45}
.ps-grid {stroke:var(--line); fill:none}
.ps-epoch {stroke:var(--soft); opacity:.5}
.ps-event {stroke:var(--ink); stroke-dasharray:2 2; opacity:.6}
.ps-fall {stroke:var(--bad); stroke-width:2}
.ps-legend {display:flex; flex-wrap:wrap; gap:2px 16px; margin-top:8px; font-size:12px}
.ps-legend i {display:inline-block; width:10px; height:10px; border-radius:2px; margin-right:5px;
  background:var(--hue)}
.ps-slices {fill:var(--hue)}
.ps-hue-hot {--hue:var(--hot-fill)}
.ps-hue-wait {--hue:var(--wait)}
""" + "".join(f".ps-hue-{number} {{--hue:{colour}}}\n" for number, colour in enumerate(_COLOURS))

STYLE = (
    f".pipestats {{{_LIGHT} background:var(--paper); color:var(--ink); max-width:1040px;"
    "box-sizing:border-box; margin:0 auto; padding:24px; overflow-wrap:anywhere; text-align:left;"
    'font:14px/1.5 system-ui,-apple-system,"Segoe UI",Roboto,sans-serif}\n'
    f"@media (prefers-color-scheme:dark) {{.pipestats {{{_DARK} color-scheme:dark}}}}\n"
    + "".join(f".pipestats {rule.strip()}}}\n" for rule in _RULES.split("}\n") if rule)
)

PAGE_STYLE = (
    "body {margin:0; background:#fcfcfb}"
    "@media (prefers-color-scheme:dark) {html {color-scheme:dark} body {background:#14171c}}"
)
