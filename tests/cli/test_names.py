"""A name cannot steer the terminal, or turn the text around it, wherever it is shown."""

import json
import re

from harness import FAULTY_SORTIE, sortie

# CSI, a right-to-left override, an isolate and the Arabic letter mark.
CONTROLS = "\u009b\u202e\u2066\u061c"
SPELT_OUT = r"\u009b\u202e\u2066\u061c"


def is_clean(text: str) -> bool:
    return not re.search(f"[{CONTROLS}]", text)


def test_controls_are_spelt_out_in_messages_pictures_traces_and_reports(job, out):
    text = job.path.read_text()
    for name in ("middle", "hidden", "weight"):
        text = text.replace(f'"{name}"', f'"{name}{CONTROLS}"')
    job.path.write_text(text)
    shown = [sortie("graph", job.path, "--pp", 3, "--format", f) for f in ("text", "dot", "json")]
    assert f"middle{CONTROLS}" in json.dumps(json.loads(shown[-1].stdout), ensure_ascii=False)
    shown += [
        sortie("check", job.path, "--pp", 3, "--v", 3),
        sortie("simulate", job.path, "--pp", 3, "--format", "svg"),
        sortie("run", job.path, "--pp", 3, "--trace", "--v", 3, "--out", out),
        sortie("report", out),
    ]
    for ended in shown:
        assert is_clean(ended.expect(0).stdout + ended.stderr)
    for name in ("timings.json", "trace.json", "report.html"):
        assert is_clean((out / name).read_text()), name
    assert SPELT_OUT in (out / "report.html").read_text()
    events = json.loads((out / "trace.json").read_text())["traceEvents"]
    assert f"middle{SPELT_OUT}" in {event["name"] for event in events}


def test_controls_are_spelt_out_in_errors(job):
    job.replace('"tanh"', f'"fail_in_step_two" attr {{ name: "how" s: "say a{CONTROLS}" }}')
    failed = sortie("run", job.path, binary=FAULTY_SORTIE).expect(1, f"a{SPELT_OUT}")
    job.append(f"b{CONTROLS}: 1")
    refused = sortie("check", job.path).expect(2)
    assert is_clean(failed.stderr + refused.stderr)
