"""sortie simulate: the schedules at the level of actions, and the files that hold them."""

import itertools
import json
import random
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

from harness import ROOT, case_job, sortie

SCHEDULES = ROOT / "tests/schedules"
CHUNKS = {"gpipe": 1, "1f1b": 1, "interleaved": 2, "zb-h1": 1, "zb-h2": 1, "zb-v": 2, "auto": 1}

# Qi et al., arXiv 2401.10241: pp, micro-batches, costs, and the bubbles of 1f1b, zb-h1, zb-h2 and
# their searched schedule.
PUBLISHED = [
    (8, 24, (18.522, 18.086, 9.337, 0.601), (0.2431, 0.1585, 0.1083, 0.0433)),
    (8, 32, (29.802, 29.428, 19.530, 0.577), (0.1898, 0.1045, 0.0559, 0.0022)),
    (32, 96, (10.419, 10.207, 7.715, 0.408), (0.2646, 0.1421, 0.0641, 0.0038)),
]
PLAIN = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n"


def simulate(schedule: object, *job: Path, costs: tuple = (), **flags: object) -> dict:
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    words += ["--costs", ",".join(map(str, costs))] if costs else []
    ended = sortie("simulate", *job, "--schedule", schedule, "--json", *words).expect(0)
    return json.loads(ended.stdout)


def orders(result: dict) -> list[str]:
    return [" ".join(entry["action"] for entry in rank) for rank in result["timeline"]]


def check_timeline(result: dict, link: float) -> None:
    """Every action runs once, on its rank, and after its input has arrived."""
    homes = result["rank_of_virtual_stage"]
    times = {}
    for rank, entries in enumerate(result["timeline"]):
        assert all(a["end"] <= b["start"] for a, b in itertools.pairwise(entries))
        for entry in entries:
            chunk, letter, batch = re.fullmatch(r"(\d+)(\D)(\d+)", entry["action"]).groups()
            assert homes[int(chunk)] == rank
            for kind in "IW" if letter == "B" else letter:
                assert times.setdefault((int(chunk), kind, int(batch)), entry) is entry
    assert len(times) == 3 * len(homes) * result["micro_batches"]
    path = [(chunk, "F") for chunk in range(len(homes))]
    path += [(chunk, "I") for chunk, _ in reversed(path)]
    for batch in range(result["micro_batches"]):
        for a, b in itertools.pairwise(path):
            arrival = times[*a, batch]["end"] + link * (homes[a[0]] != homes[b[0]])
            assert times[*b, batch]["start"] >= arrival - 1e-5
        for chunk in range(len(homes)):
            assert times[chunk, "W", batch]["start"] >= times[chunk, "I", batch]["start"]
    assert result["makespan"] == max(entry["end"] for entry in times.values())


@pytest.mark.parametrize(("pp", "count", "costs", "bubbles"), PUBLISHED)
def test_bubbles_are_the_published_ones(pp, count, costs, bubbles):
    peaks = {"1f1b": list(range(pp, 0, -1)), "zb-h1": [pp] * pp, "zb-h2": [2 * pp - 1] * pp}
    for (schedule, peak), bubble in zip(peaks.items(), bubbles, strict=False):
        result = simulate(schedule, pp=pp, micro_batches=count, costs=costs)
        assert result["bubble"] == pytest.approx(bubble, abs=1e-4)
        assert result["peak_in_flight"] == peak


@pytest.mark.parametrize(("pp", "count", "costs", "bubbles"), PUBLISHED)
def test_auto_reaches_the_lower_bounds(pp, count, costs, bubbles):
    f, i, w, link = costs
    found = simulate("auto", pp=pp, micro_batches=count, costs=costs, max_in_flight=2 * pp)
    by_hand = simulate("zb-h2", pp=pp, micro_batches=count, costs=costs)
    work = count * (f + i + w)
    assert max(found["peak_in_flight"]) <= 2 * pp
    assert found["makespan"] == pytest.approx((pp - 1) * (f + link) + work)
    assert found["makespan"] <= by_hand["makespan"] < 1.0001 * found["makespan"]
    # The last rank must run all but 2 pp of its W before its last I can set out for rank 0.
    least_span = (pp - 1) * (f + i + 2 * link) + work - (2 * pp - 1) * w
    assert found["bubble"] == pytest.approx(1 - work / least_span)
    assert found["bubble"] < by_hand["bubble"]

    unlimited = simulate("auto", pp=pp, micro_batches=count, costs=costs, max_in_flight=count)
    assert unlimited["makespan"] == found["makespan"]
    assert unlimited["bubble"] <= bubbles[3] + 1e-4


@pytest.mark.parametrize("schedule", CHUNKS)
def test_any_size_gives_a_sound_timeline(schedule):
    for pp, count in [(1, 1), (1, 3), (2, 1), (3, 2), (3, 5), (4, 3), (4, 7), (5, 13)]:
        result = simulate(schedule, pp=pp, micro_batches=count, costs=(3, 4, 2, 0.5))
        assert len(result["rank_of_virtual_stage"]) == pp * CHUNKS[schedule]
        check_timeline(result, 0.5)


@pytest.mark.parametrize("chunks", [1, 2, 3, 4])
def test_interleaving_divides_the_idle_time(chunks):
    for count in [4, 8, 9, 11]:
        result = simulate("interleaved", pp=4, micro_batches=count, chunks=chunks)
        check_timeline(result, 0)
        assert result["makespan"] == pytest.approx(3 * count + 3 * 3 / chunks)


def test_zb_v_has_no_bubble_in_the_memory_of_1f1b():
    result = simulate("zb-v", pp=4, micro_batches=9)
    assert result["rank_of_virtual_stage"] == [0, 1, 2, 3, 3, 2, 1, 0]
    assert (result["bubble"], result["peak_in_flight"]) == (0, [4] * 4)


@pytest.mark.parametrize("seed", range(12))
def test_auto_keeps_to_its_limit_and_is_never_worse_than_a_schedule_that_fits(seed):
    draw = random.Random(seed)
    pp, chunks = draw.randint(2, 5), 1 + seed % 3
    costs = (draw.randint(1, 9), draw.randint(1, 9), draw.randint(0, 9), draw.randint(0, 3))
    flags = {"pp": pp, "micro_batches": draw.randint(1, 10), "costs": costs, "chunks": chunks}
    rivals = [["gpipe", "1f1b", "zb-h1", "zb-h2"], ["zb-v"], ["interleaved"]][chunks - 1]
    by_hand = [simulate(schedule, **flags) for schedule in rivals]
    for limit in [1, pp, 2 * pp]:
        found = simulate("auto", max_in_flight=limit, **flags)
        check_timeline(found, costs[3])
        assert max(found["peak_in_flight"]) <= limit
        for rival in by_hand:
            if max(rival["peak_in_flight"]) <= limit:
                assert (found["makespan"], found["bubble"]) <= (rival["makespan"], rival["bubble"])


def test_costs_may_have_spaces_around_them():
    assert simulate("1f1b", costs=(" 1", "2 ", " 3 ", 4)) == simulate("1f1b", costs=(1, 2, 3, 4))


def test_the_drawing_shows_each_rank_in_time():
    assert sortie("simulate", "--pp", 2, "--micro-batches", 2).expect(0).stdout == (
        "1f1b: 2 ranks, 2 virtual stages, 2 micro-batches\n\n"
        "rank 0 F0 F1 ......B0    ...B1    \n"
        "rank 1 ...F0 B0    F1 B1    ......\n\n"
        "F forward   B whole backward   . idle\n"
        "makespan 9, bubble 33.33%, at most 2 in flight\n"
    )
    large = sortie("simulate", "--schedule", "zb-v", "--pp", 16, "--micro-batches", 256).expect(0)
    assert re.fullmatch("rank  0 [FIWfiw.]+", large.stdout.splitlines()[2])
    assert max(map(len, large.stdout.splitlines())) == 120
    assert "Some actions are too short to show" in large.stdout


def test_a_files_name_stays_text(tmp_path):
    path = tmp_path / '<b a="&">\\.csv'
    path.write_text(PLAIN)
    assert simulate(path)["schedule"] == str(path)
    svg = ElementTree.fromstring(sortie("simulate", "--schedule", path, "--format", "svg").stdout)
    assert [span.text for span in svg.findall(".//{*}tspan")] == [str(path)]
    assert len(svg.findall(".//{*}title")) == 8


def test_a_job_gives_its_own_stages_and_costs():
    job = case_job("gpt2")
    estimated = simulate("zb-h1", job, pp=2, micro_batches=4)
    check_timeline(estimated, 0)
    first, last = (rank[0]["end"] - rank[0]["start"] for rank in estimated["timeline"])
    assert first != last
    assert first + last == pytest.approx(2)
    flags = {"pp": 2, "micro_batches": 4, "costs": (3, 4, 2, 1)}
    assert simulate("zb-h1", job, **flags) == simulate("zb-h1", **flags)


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        ("--schedule zb-h3", 'Did you mean "zb-h'),
        ("--costs 1,1", "--costs: expected F,I,W,LINK"),
        ("--costs 1,x,1,0", '--costs: expected a number, found "x"'),
        ("--costs 1,-1,1,0", "0 or more"),
        ("--costs 0,0,0,1", "above 0"),
        ("--costs 1e308,1,1,0", "at most 1e+100"),
        ("--pp 1 --costs 1,1,1,1e12", "in one unit"),
        ("--pp 0", "--pp: pp is 0"),
        ("--micro-batches 0", "--micro-batches: "),
        ("--schedule zb-v --chunks 3", "--chunks: schedule.chunks is 3, but must be 2"),
        ("--schedule interleaved --chunks 0", "--chunks: "),
        ("--schedule auto --max-in-flight 0", "--max-in-flight: "),
        ("--schedule zb-h2 --max-in-flight 6", "holds 7 of 16 micro-batches, and the limit is 6"),
        ("--pp 1024 --micro-batches 65536", "Use fewer"),
        ("--format png", "no format"),
        ("--dp 2", "--dp: without a job"),
        ("--schedule absent.csv", "absent.csv: cannot read the schedule file"),
    ],
)
def test_bad_flags_are_refused(flags, mention):
    assert sortie("simulate", *flags.split()).expect(2, mention).stdout == ""


@pytest.mark.parametrize("schedule", CHUNKS)
def test_a_written_file_reads_back(schedule, tmp_path):
    path = tmp_path / "written.csv"
    flags = ["--schedule", schedule, "--pp", 3, "--micro-batches", 5]
    path.write_text(sortie("simulate", *flags, "--format", "csv").expect(0).stdout)
    assert simulate(path) == simulate(schedule, pp=3, micro_batches=5) | {"schedule": str(path)}


@pytest.mark.parametrize(
    "content",
    [
        b"0F0,0F1,(0F2;0B0)OVERLAP_F_B,0I1,0B2,0W1\n,1F0,1B0,1F1,,1B1,1F2,1B2",
        b"\xef\xbb\xbf0F0;0F1;(0F2;0B0)OVERLAP_F_B;0I1;0B2;0W1\r\n;1F0;1B0;1F1;1B1;1F2;1B2\r\n;;;\r\n",
        b'sep=;\n"0F0";"0F1";"(0F2;0B0)OVERLAP_F_B";0I1;0B2;0W1\n\n\n"";1F0;1B0;1F1;1B1;1F2;1B2\n',
        b"\n0f0, 0f1 ,(0f2; 0b0)overlap_f_b,0i1,0b2,0w1,,\r1f0,1b0,\xc2\xa01f1,1b1,1f2,1b2\r",
        b"0F0\t0F1\t0F2\t0B0\t0I1\t0B2\t0W1\r\n1F0\t1B0\t1F1\t1B1\t1F2\t1B2\r\n",
        b"0F0,0F1,(0F2,0B0)OVERLAP_F_B,0I1,0B2,0W1\n1F0,1B0,1F1,1B1,1F2,1B2\n",
        b'"# a, note",,\n0F0,0F1,0F2,0B0,0I1,0B2,0W1\n1F0,1B0,1F1,1B1,1F2,1B2\n',
        b'# my "best", so far\n"0F0,0F1,0F2,0B0,0I1,0B2,0W1"\n"1F0,1B0,1F1,1B1,1F2,1B2"\n',
        b"0UNSHARD,0F0,0SEND_F0,0F1,0F2,0RECV_B0,0B0,0I1,0B2,0W1,0REDUCE_GRAD,0RESHARD\n"
        b"1RECV_F0,1F0,1B0,1SEND_B0,1WAIT_SEND_B0,1F1,1B1,1F2,1B2,1WAIT_REDUCE_GRAD\n",
    ],
)
def test_files_read_the_same_however_they_were_saved(content, tmp_path):
    (tmp_path / "saved.csv").write_bytes(content)
    assert orders(simulate(tmp_path / "saved.csv")) == [
        "0F0 0F1 0F2 0B0 0I1 0B2 0W1",
        "1F0 1B0 1F1 1B1 1F2 1B2",
    ]


@pytest.mark.parametrize(
    ("old", "new", "mention"),
    [
        ("1F1,", "", "row 2, column 2: 1F1 is missing"),
        ("1F1", "", "row 2, column 3: 1F1 is missing"),
        (",0B1", "", "row 1, column 4: 0B1 is missing"),
        ("0B1", "0I1", "row 1, column 5: 0W1 is missing"),
        ("1F1", "1F0", "row 2, column 3: 1F0 is repeated: column 1 has it too"),
        ("1B1", "1B1,1W1", "row 2, column 5: 1W1 repeats the work of 1B1 in column 4"),
        ("\n1F0", "\n\n1X0", 'row 3, column 1: "1X0" is not an action'),
        ("0B0", "0BO", 'row 1, column 3: "0BO" is not an action'),
        ("0B0", "0B", 'row 1, column 3: "0B" is not an action'),
        ("0B0", "0B99999999999", "row 1, column 3: "),
        ("0F1,0B0", "(0F1;0B0", "row 1, column 2: "),
        ("0B0", '"0B0', "row 1, column 3: this quote is never closed"),
        ("0B0", '0"B0', "row 1, column 3: a quote stands within a cell"),
        ("0B0", "0B7", "row 1, column 3: 0B7 is of micro-batch 7"),
        ("0B0", "7B0", "row 1, column 3: 7B0 is of stage 7"),
        ("0B0", "1B0", "row 1, column 3: 1B0 is of stage 1, which row 2 has"),
        ("1F0,1B0,1F1,1B1", "2F0,2B0,2F1,2B1", "row 2, column 1: 2F0 is of stage 2, but stage 1"),
        ("1F0,1B0,1F1,1B1", "1UNSHARD", "row 2, column 1: this row has no F"),
        (PLAIN, ",,\n", "this schedule is empty"),
    ],
)
def test_a_fault_in_a_file_is_named_by_row_and_column(old, new, mention, tmp_path):
    path = tmp_path / "faulty.csv"
    path.write_text(PLAIN.replace(old, new))
    sortie("simulate", "--schedule", path).expect(2, f"{path}: {mention}")


def test_a_deadlock_prints_its_cycle_and_no_bystander(tmp_path):
    path = tmp_path / "stuck.csv"
    path.write_text("0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1B1\n2F0,2F1,2I0,2W0,2B1\n")
    assert sortie("simulate", "--schedule", path).expect(2, "deadlocks").stderr.split("\n")[
        1:-2
    ] == [
        "  rank 1 waits at 1B0 (row 2, column 2) for rank 2 to run 2I0 (row 3, column 3)",
        "  rank 2 waits at 2F1 (row 3, column 2) for rank 1 to run 1F1 (row 2, column 3)",
    ]
    path.write_text("0F0,0W0,0I0\n")
    sortie("simulate", "--schedule", path).expect(2, "waits at 0W0", "to run 0I0")


@pytest.mark.parametrize("flag", ["--pp", "--micro-batches", "--chunks"])
def test_a_flag_may_agree_with_a_file_but_not_contradict_it(flag):
    path = SCHEDULES / "overlapped_v.csv"
    agreeing = 3 if flag == "--micro-batches" else 2
    sortie("simulate", "--schedule", path, flag, agreeing).expect(0)
    sortie("simulate", "--schedule", path, flag, 5).expect(2, f"{flag} 5 contradicts {path}")
