"""Jobs that would fail late, or train on nonsense, are refused by `check`."""

import numpy as np
import pytest

from harness import sortie
from tensor_files import read_tensors, write_tensors

EVEN, ODD = "run_per_steps: 2", "run_per_steps: 2 run_at_offset: 1"
HALVE, DOUBLE = "send_down_per_steps: 2", "reply_up_per_steps: 2"


def joined_branches(folder, left: list[str], right: list[str]):
    """A job that passes x through two chains of amplifiers, and adds their ends."""
    tasks, ends = "", []
    for side, chain in (("left", left), ("right", right)):
        tensor = "x"
        for i, settings in enumerate(chain):
            op = f'op {{ type: "relu" inputs: "{tensor}" outputs: "{side}{i}" }}'
            tensor = f"{side}{i}"
            tasks += f'task {{ name: "{tensor}" type: AMPLIFIER {settings} {op} }}\n'
        ends.append(tensor)
    write_tensors(folder / "data.safetensors", {"x": np.arange(24, dtype="f4")})
    (folder / "job.pbtxt").write_text(f"""program {{
        input {{ name: "x" shape: [-1] }}
        {tasks}
        task {{ name: "join" op {{ type: "add" inputs: {ends} outputs: "sum" }} }}
        fetch: "sum"
      }}
      data {{ path: "data.safetensors" batch_size: 4 }}
      schedule {{ micro_batches: 4 }}""")
    return folder / "job.pbtxt"


@pytest.mark.parametrize(
    ("left", "right", "skipper"),
    [
        ([EVEN], [], "left0"),
        ([EVEN, ""], [], "left0"),
        ([EVEN], [ODD], "right0"),
        ([EVEN], ["run_per_steps: 4"], "right0"),
        ([EVEN, HALVE], [HALVE], "left0"),
        ([EVEN, DOUBLE], [DOUBLE, EVEN], "right1"),
    ],
)
def test_rows_that_an_amplifier_skips_on_one_side_only_are_refused(left, right, skipper, tmp_path):
    job = joined_branches(tmp_path, left, right)
    sortie("check", job).expect(2, f"{job}:", '"join"', f'task "{skipper}" runs its ops on only')


@pytest.mark.parametrize(
    ("left", "right", "sums"),
    [
        ([EVEN], [EVEN], range(0, 48, 4)),
        ([EVEN, EVEN], [EVEN], range(0, 48, 4)),
        ([ODD, HALVE], [HALVE], range(2, 48, 4)),
        ([f"{EVEN} {HALVE}"], [HALVE], range(1, 48, 4)),
    ],
)
def test_rows_that_both_sides_keep_are_added(left, right, sums, tmp_path, out):
    sortie("run", joined_branches(tmp_path, left, right), "--out", out).expect(0)
    assert read_tensors(out / "outputs.safetensors")["sum"].tolist() == list(sums)
