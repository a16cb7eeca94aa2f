"""What hf.chat_data makes of conversations, under templates of every style."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, GenerationConfig, PreTrainedTokenizerFast

import chat_templates as styles
import sortie
from sortie import hf


def say(role: str, content: str | None, **more) -> dict:
    return {"role": role, "content": content, **more}


def call(arguments: object, name: str = "tide") -> dict:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls: dict, content: str | None = None) -> dict:
    turn = say("assistant", content, tool_calls=list(calls))
    messages = [say("user", "When?"), turn, say("tool", 'At "noon"'), say("assistant", "Noon.")]
    tools = [{"type": "function", "function": {"name": "tide", "description": "High water"}}]
    return {"messages": [*messages, say("user", "Sure?"), say("assistant", "Yes.")], "tools": tools}


TWO_TURNS = [
    *(say("developer", "Be brief."), say("user", "Hi"), say("assistant", "Hi")),
    *(say("user", "Bye"), say("assistant", "Adieu")),
]
ARGUMENTS = {"port": "Brést", "days": 2}
CALL = '{"name": "tide", "arguments": {"port": "Brést", "days": 2}}'
NO_THOUGHT = "<think>\n\n</think>\n\n"


class Model:
    """A Llama without weights, whose tokens are bytes and `styles.CONTROLS`."""

    def __init__(self, folder):
        self.folder = folder
        letters = sorted(pre_tokenizers.ByteLevel.alphabet())
        core = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.add_special_tokens(styles.CONTROLS)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
        config = {"model_type": "llama", "vocab_size": core.get_vocab_size(), "eos_token_id": 256}
        (folder / "config.json").write_text(json.dumps(config | sizes | {"num_hidden_layers": 2}))
        # Its pad token is beyond the model's table.
        self.tokenizer = PreTrainedTokenizerFast(
            tokenizer_object=core, eos_token="<eos>", pad_token="<pad>"
        )
        self.tokenizer.save_pretrained(folder)

    def data(self, template: str | None, *records):
        lines = self.folder / "chats.jsonl"
        lines.write_text("".join(json.dumps(record) + "\n" for record in records))
        return hf.chat_data(self.folder, lines, self.folder / "rows", template=template)

    def encode(self, template: str, record) -> tuple[str, list[str], set[str]]:
        """The text, each stretch of it that counts, and the tokens that end a turn."""
        path = self.data(template, record)
        rows = load_file(path)
        labels = rows["labels"][0]
        edges = np.flatnonzero(np.diff(labels >= 0, prepend=False, append=False)).reshape(-1, 2)
        with safe_open(path, "np") as file:
            ends = json.loads(file.metadata()["sortie.chat"])["end_tokens"]
        return (
            self.tokenizer.decode(rows["input_ids"][0]),
            [self.tokenizer.decode(labels[start:end]) for start, end in edges],
            set(self.tokenizer.convert_ids_to_tokens(ends)),
        )


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    return Model(tmp_path / "model")


@pytest.mark.parametrize(
    ("style", "turns", "ends"),
    [
        ("CHATML", ["Hi<end>\n", "Adieu<end>\n"], {"<end>"}),
        ("MARKING", ["Hi<end>", "Adieu<end>"], {"<end>"}),
        ("LLAMA_3", ["Hi<end>", "Adieu<end>"], {"<end>"}),
        ("QWEN_3", ["Hi<end>\n", NO_THOUGHT + "Adieu<end>\n"], {"<end>"}),
        ("GEMMA", ["Hi<end>\n", "Adieu<end>\n"], {"<end>"}),
        ("MISTRAL", [" Hi<eos>", " Adieu<eos>"], {"<eos>"}),
        ("PHI_3", ["Hi<end>\n", "Adieu<end>\n"], {"<end>"}),
        ("OLMO", ["Hi<end>", "Adieu<eos>"], {"<end>", "<eos>"}),
        ("MARKING_WORDS", ["Hi<end>", "Adieu<end>"], {"<end>"}),
        ("MARKING_HEADER", ["Hi<end>", "Adieu<end>"], {"<end>"}),
        ("THINKING", ["Hi<end>\n", "\n</think>\n\nAdieu<end>\n"], {"<end>"}),
        ("PLAIN", ["Hi\nEND\n", "Adieu\nEND\n"], set()),
    ],
)
def test_exactly_the_assistants_turns_count(model, style, turns, ends):
    template = getattr(styles, style)
    as_system = [say("system", "Be brief."), *TWO_TURNS[1:]]
    text = model.tokenizer.apply_chat_template(as_system, chat_template=template, tokenize=False)
    assert "Be brief." in text
    assert model.encode(template, TWO_TURNS) == (text, turns, ends)


@pytest.mark.parametrize(
    ("style", "turn", "ends"),
    [
        ("CHATML", f"<call>{CALL}</call><end>\n", {"<end>"}),
        ("MARKING", f"<call>{CALL}</call><end>", {"<end>"}),
        ("LLAMA_3", f"{CALL}<eom>", {"<end>", "<eom>"}),
        ("QWEN_3", f"<call>{CALL}</call><end>\n", {"<end>"}),
        ("MISTRAL", f" <call>{CALL}</call><eos>", {"<eos>"}),
    ],
)
def test_a_tool_call_counts_whole_and_is_encoded_once(model, style, turn, ends):
    template = getattr(styles, style)
    found = model.encode(template, calling(call(ARGUMENTS)))
    assert (found[1][0], len(found[1]), found[2]) == (turn, 3, ends)
    in_strings = calling(call(json.dumps(ARGUMENTS)))
    assert model.encode(template, in_strings | {"tools": json.dumps(in_strings["tools"])}) == found


@pytest.mark.parametrize("pasted", ["c.function.arguments", "'' + c.function.arguments"])
@pytest.mark.parametrize("arguments", [ARGUMENTS, json.dumps(ARGUMENTS)])
def test_a_template_that_pastes_arguments_gets_json(model, pasted, arguments):
    template = styles.CHATML.replace("c.function | tojson", pasted)
    turns = model.encode(template, calling(call(arguments)))[1]
    assert turns[0] == '<call>{"port": "Brést", "days": 2}</call><end>\n'


def test_a_token_within_a_turn_does_not_stop_generation(model):
    unclosed = styles.chatml(end="{{ '<end>' if add_generation_prompt or not loop.last else '' }}")
    cut_short = styles.MARKING.replace("<end>{% endgeneration %}", "{% endgeneration %}.<end>")
    for template in (unclosed, cut_short):
        assert model.encode(template, calling(call(ARGUMENTS))["messages"][:2])[2] == {"<end>"}


def test_no_header_counts_between_two_marked_turns(model):
    turns = model.encode(styles.MARKING_HEADER, [*TWO_TURNS[:3], TWO_TURNS[4]])[1]
    assert turns == ["Hi<end>", "Adieu<end>"]


def test_a_template_that_knows_developers_keeps_them(model):
    template = styles.CHATML.replace("m.role", "'dev' if m.role == 'developer' else m.role")
    assert model.encode(template, TWO_TURNS)[0].startswith("<turn>dev\nBe brief.")


def test_reasoning_counts_where_the_template_keeps_it(model):
    earlier = say("assistant", "Hi", reasoning_content="A greeting", weight=0)
    for last in (say("assistant", "2", thinking="Add"), say("assistant", "<think>Add</think>2")):
        turns = model.encode(styles.QWEN_3, [say("user", "Hi"), earlier, say("user", "1+1"), last])[
            1
        ]
        assert turns == ["<think>\nAdd\n</think>\n\n2<end>\n"]


def with_first_answer(answer: dict) -> list[dict]:
    return [*TWO_TURNS[:2], answer, *TWO_TURNS[3:]]


@pytest.mark.parametrize(
    ("template", "record", "cause"),
    [
        (styles.GEMMA, calling(call(ARGUMENTS)), "drops the tool 'tide'"),
        (
            styles.GEMMA,
            calling(call(ARGUMENTS))["messages"],
            "drops arguments of the call of 'tide'",
        ),
        (
            styles.GEMMA,
            [*TWO_TURNS[1:3], *TWO_TURNS],
            r"drops the content of message 3 \(developer",
        ),
        (styles.GEMMA, [TWO_TURNS[1], say("tool", "Hi"), TWO_TURNS[2]], r"message 2 \(tool"),
        (styles.LLAMA_3, calling(call({}), call({}, "moon")), "drops the call of 'moon'"),
        (styles.LLAMA_3, calling(call({}), content="Wait"), "drops the content of message 2"),
        (styles.CHATML.replace("m.content", "m.content[:4]"), TWO_TURNS, "drops"),
        (
            styles.QWEN_3,
            with_first_answer(say("assistant", "<think>a</think>b")),
            "drops the content",
        ),
        (
            styles.QWEN_3,
            with_first_answer(say("assistant", "b", thinking="a")),
            'drops the "thinking"',
        ),
        (
            styles.MARKING_WORDS.replace(
                styles.CALLS + "{% endgeneration %}", "{% endgeneration %}" + styles.CALLS
            ),
            calling(call(ARGUMENTS)),
            "in message 2 outside a turn",
        ),
        (
            styles.CHATML.replace("assistant\n", "model\n<think>"),
            TWO_TURNS,
            "rewrites message 3",
        ),
        (styles.CHATML, calling(call("{'port': 1}")), "a string that is not JSON"),
        (styles.CHATML, calling(call('"{}"')), "must be an object"),
        (styles.CHATML, {"messages": TWO_TURNS, "system": "Rules"}, '"system", which would be'),
        (
            styles.CHATML,
            with_first_answer(say("assistant", "", function_call={"name": "f"})),
            "function_call",
        ),
    ],
    ids=range(15),
)
def test_a_line_of_which_anything_would_be_lost_is_refused(model, template, record, cause):
    with pytest.raises(sortie.InputError, match=r"chats\.jsonl:1: .*" + cause):
        model.data(template, record)


def test_a_tuned_model_keeps_its_template_and_stops_where_a_turn_ends(model, out):
    answers = {"a": "yes", "bb": "no way"}
    chats = [[say("user", question), say("assistant", text)] for question, text in answers.items()]
    job = sortie.Job(model={"path": model.folder}, optimizer={"name": "adamw", "lr": 0.01})
    job.data = {"path": model.data(styles.CHATML, *chats), "batch_size": 2}
    sortie.run(job, out=out, steps=150, quiet=True)

    tokenizer = AutoTokenizer.from_pretrained(out)
    assert tokenizer.chat_template == styles.CHATML
    ends = tokenizer.convert_tokens_to_ids(["<eos>", "<end>"])
    assert GenerationConfig.from_pretrained(out).eos_token_id == ends
    prompt = tokenizer.apply_chat_template(chats[0][:1], add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(sortie.generate(out, [prompt])[0]) == "yes<end>"

    (out / "generation_config.json").write_text('{"num_beams": 2}')
    how = {"chat": True, "ignore_model_settings": True, "repetition_penalty": 1.01}
    assert hf.generate(out, list(answers), **how) == list(answers.values())
