"""Small templates with the habits of those that people use."""

CONTROLS = [
    *("<eos>", "<turn>", "<end>", "<call>", "</call>", "<eom>", "<head>", "</head>"),
    *("[INST]", "[/INST]", "<think>", "</think>", "<user>", "<assistant>"),
]
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
PROMPT = "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"


def chatml(body: str = "{{ m.content }}" + CALLS, end: str = "<end>\n{{ '' }}") -> str:
    return (
        TOOLS + "{% for m in messages %}<turn>{{ m.role }}\n" + body + end + "{% endfor %}" + PROMPT
    )


CHATML = chatml()
MARKING = chatml(
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}" + CALLS + "<end>"
    "{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %}",
    end="",
)

# A call replaces the content, ends with a token of its own, and only the first is rendered. As in
# the first release, a header follows the last turn whether it is asked for or not.
LLAMA_3 = (
    TOOLS + "{% for m in messages %}<head>{{ m.role }}</head>\n\n"
    "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}<eom>"
    "{% elif m.role == 'tool' %}{{ m.content | tojson }}<end>"
    "{% else %}{{ m.content | trim }}<end>{% endif %}{% endfor %}"
    "<head>assistant</head>\n\n{{ '' }}"
)

# Reasoning is kept only after the last question, and the last turn always has a block for it.
QWEN_3 = (
    "{% set at = namespace(question=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set at.question = loop.index0 %}{% endif %}{% endfor %}"
) + chatml(
    "{% set parts = m.content.split('</think>') %}"
    "{% set inline = parts[0].split('<think>')[-1] if parts[1:] else '' %}"
    "{% set thought = m.reasoning_content or inline %}"
    "{% if m.role == 'assistant' and loop.index0 > at.question and (loop.last or thought) %}"
    "<think>\n{{ thought | trim }}\n</think>\n\n{% endif %}{{ parts[-1] | trim }}" + CALLS
)

# The system's message opens the first question, the assistant has another name, and tools are
# unknown.
GEMMA = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in messages if m.role in ['user', 'assistant'] %}"
    "<turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{{ system if loop.first else '' }}{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}"
)

# The tools and the system's message go with the last question, and a turn has no header.
MISTRAL = (
    "{% set questions = messages | selectattr('role', 'equalto', 'user') | list %}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if m is sameas questions[-1] %}" + TOOLS + "{% endif %}[INST] "
    "{% if m is sameas questions[-1] and messages[0].role == 'system' %}"
    "{{ messages[0].content }}\n\n{% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT] {{ m.content }}[/RESULT]"
    "{% elif m.role == 'assistant' %}{{ ' ' + m.content }}" + CALLS + "<eos>{% endif %}{% endfor %}"
)

# The end token of the text follows a conversation, and it starts as a header does.
PHI_3 = (
    "{% for m in messages %}<{{ m.role }}>\n{{ m.content }}<end>\n{% endfor %}"
    "{{ '<assistant>\n' if add_generation_prompt else eos_token }}"
)

# Without a token of its own, for a base model.
PLAIN = (
    "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\nEND\n{% endfor %}"
    "### assistant:\n{{ '' }}"
)

# The last turn is closed by another token than the others.
OLMO = chatml(end="{{ eos_token if loop.last and m.role == 'assistant' else '<end>' }}")

# Its marks leave the end of a turn out.
MARKING_WORDS = MARKING.replace("<end>{% endgeneration %}", "{% endgeneration %}<end>")

# Its marks take the header in.
MARKING_HEADER = (
    "{% for m in messages %}{% if m.role == 'assistant' %}"
    "{% generation %}<turn>assistant\n{{ m.content }}<end>{% endgeneration %}"
    "{% else %}<turn>{{ m.role }}\n{{ m.content }}<end>{% endif %}{% endfor %}" + PROMPT
)

# The prompt opens a block of reasoning, which only the last turn has.
THINKING = QWEN_3.replace(PROMPT, PROMPT.replace("\n", "\n<think>\n"))
