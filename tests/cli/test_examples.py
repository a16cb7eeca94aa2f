import json
import socket

from harness import BUILD, ROOT, sortie

STREAM = BUILD / "examples/stream"
STREAM_JOB = ROOT / "examples/stream/job.pbtxt"


def stream(tmp_path, text, *flags):
    numbers = tmp_path / "numbers.txt"
    numbers.write_text(text)
    with numbers.open() as stdin:
        return sortie("run", STREAM_JOB, *flags, binary=STREAM, stdin=stdin)


def test_the_stream_example_gives_the_same_lines_on_any_pipeline(tmp_path):
    text = "\n".join(map(str, range(1, 21)))
    for flags in [(), ("--pp", 1), ("--mp", 2), ("--transport", "tcp")]:
        assert stream(tmp_path, text, *flags).expect(0).stdout == "10.5\n14.5\n18.5\n"


def test_training_on_the_stream_examples_operators_resumes_with_the_same_bits(tmp_path):
    job, numbers = tmp_path / "job.pbtxt", tmp_path / "numbers.txt"
    job.write_text("""program { param { name: "w" shape: 1 init { constant: 1 } }
        task { type: SOURCE op { type: "read_numbers" outputs: "raw" } }
        task { op { type: "moving_average" inputs: "raw" outputs: "x" attr { name: "window" i: 5 } }
               op { type: "mul" inputs: ["x", "w"] outputs: "y" }
               op { type: "mse" inputs: ["y", "raw"] outputs: "loss" } } loss: "loss" }
        data { batch_size: 3 } optimizer { name: "sgd" lr: 0.01 } checkpoint { every: 2 }""")
    numbers.write_text(" ".join(str(n / 7) for n in range(20)))

    def train(name, steps):
        flags = ("--out", tmp_path / name, "--steps", steps, "--resume")
        with numbers.open() as stdin:
            sortie("run", job, *flags, binary=STREAM, stdin=stdin).expect(0)
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert train("parts", 2) != train("parts", 5) == train("whole", 5)


def test_an_operators_error_names_its_rank_and_task(tmp_path):
    stream(tmp_path, "1 2 three").expect(1, "rank 0", 'task "read"', "no number")


def test_one_call_in_main_gives_the_other_commands_too():
    assert "moving_average" in sortie("graph", STREAM_JOB, binary=STREAM).expect(0).stdout
    sortie("check", STREAM_JOB).expect(2, 'unknown operator "read_numbers"')


def test_the_embedded_example_learns_its_curve(out):
    with socket.socket() as reserved:
        # Held, so that no one else takes the port; the carrier may share it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        master = f"127.0.0.1:{reserved.getsockname()[1]}"
        sortie(master, out, binary=BUILD / "examples/embedded").expect(0)
    losses = [json.loads(line)["loss"] for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.01 < losses[0]
