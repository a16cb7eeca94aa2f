"""The completion scripts, in the real shells."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import DEADLINE_S, SORTIE, case_job, sortie

# Each prints what is offered after the line $1. bash leaves paths to readline.
ASK = {
    "bash": r"""
        source ./script
        compopt() { fallback=yes; }
        read -ra COMP_WORDS <<<"${1//=/ = }"
        [[ $1 != *' ' ]] || COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _sortie
        [[ -z $fallback || ${#COMPREPLY[@]} != 0 ]] || compgen -f -- "${COMP_WORDS[-1]}"
        printf '%s\n' "${COMPREPLY[@]}"
    """,
    # zsh completes only at a terminal. compadd is where every match passes.
    "zsh": r"""
        cp script _sortie
        cat >.zshrc <<'END'
            fpath=($PWD $fpath); autoload compinit; compinit -u
            compadd() {
                local -a matches
                [[ " $* " == *' -'[ADO]' '* ]] || builtin compadd -O matches "$@"
                print -rl -- $matches >>offered
                builtin compadd "$@"
            }
            unsetopt auto_list
            ask() { LBUFFER=$LINE; zle complete-word; BUFFER=exit; zle accept-line }
            zle -N zle-line-init ask
END
        zmodload zsh/zpty
        export LINE=$1
        : >offered
        zpty inner zsh -d -i
        zpty -r inner >/dev/null
        cat offered
    """,
    "fish": "source ./script; complete --do-complete $argv[1] | cut -f 1",
}


@pytest.fixture(params=ASK)
def offered(request, tmp_path: Path):
    shell = request.param
    if shutil.which(shell) is None:
        pytest.skip(f"{shell} is not installed")
    (tmp_path / "script").write_text(sortie("completion", shell).expect(0).stdout)
    (tmp_path / "job.pbtxt").touch()

    def ask(words: str) -> set[str]:
        name = [] if shell == "fish" else [shell]
        done = subprocess.run(
            [shell, "-c", ASK[shell], *name, f"sortie {words}"],
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin:/usr/local/bin", "HOME": tmp_path, "TERM": "xterm"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=DEADLINE_S,
        )
        assert done.stderr == ""
        return {word.rstrip("=").rpartition("=")[2] for word in done.stdout.split()}

    return ask


def test_the_commands_and_flags_of_the_help_are_offered(offered):
    commands = re.findall(r"^  ([a-z]+) ", sortie("--help").stdout, re.M)
    assert {"run", "completion"} <= set(commands) <= offered("")
    for command in ("run", "plan"):
        flags = re.findall(r"^  (?:-h,)?(--[a-z-]+)", sortie(command, "--help").stdout, re.M)
        assert offered(f"{command} job.pbtxt --") == set(flags)


def test_values_and_paths_are_offered(offered):
    assert offered("run --device ") == {"auto", "cpu", "cuda"}
    assert offered("run --device=c") == {"cpu", "cuda"}
    assert offered("graph --format ") == {"text", "dot", "json"}
    assert offered("completion ") == {"bash", "fish", "zsh"}
    assert offered("run --trace jo") == {"job.pbtxt"}
    assert offered("run --steps ") == set()


def test_every_value_offered_is_one_that_the_flag_takes():
    choices = re.findall(r"check:(--\S+):\*\) words='(.+)'", sortie("completion", "bash").stdout)
    assert ("--transport", "auto tcp") in choices
    for flag, words in choices:
        for word in words.split():
            sortie("check", case_job("mlp"), flag, word, "--memory", "1G").expect(0)


def test_a_program_is_completed_under_its_own_name(tmp_path):
    (tmp_path / "mine").symlink_to(SORTIE)
    assert "complete -F _mine mine" in sortie("completion", "bash", binary=tmp_path / "mine").stdout
    (tmp_path / "a;b").symlink_to(SORTIE)
    sortie("completion", "bash", binary=tmp_path / "a;b").expect(2, 'cannot complete "a;b"')


def test_an_unknown_shell_is_refused():
    sortie("completion", "csh").expect(2, 'expected bash, zsh or fish, found "csh"')
