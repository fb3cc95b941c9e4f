"""Help on the command line: the tasks and keys for `--help`, and tab completion.

`python -m runner.cli.help > docs/keys.md` writes the same keys as a page.
"""

import os
import re
import sys
import textwrap
from collections.abc import Sequence

from runner.config import keys
from runner.config.schema import Config
from runner.config.section import Declaration
from runner.tasks import task_names, task_summary

INDENT = " " * 6
WRAPPER = textwrap.TextWrapper(100, INDENT, subsequent_indent=INDENT, break_on_hyphens=False)
# It follows Hydra's script, whose function still completes other Hydra programs.
BASH = """
lockstep_completion()
{
    if [[ $COMP_LINE == *" -m runner "* ]]; then
        local python=${COMP_LINE%% *}
        COMPREPLY=($(COMP_LINE=$COMP_LINE $python -m runner -sc query=bash 2> /dev/null))
    else
        hydra_bash_completion
    fi
}
complete -o nospace -o default -F lockstep_completion python python3"""
FISH = """
function lockstep_completion
    set -lx COMP_LINE (commandline -cp)
    python -m runner -sc query=fish 2> /dev/null
end
complete -c python -n 'string match -q -- "* -m runner *" (commandline -cp)' \\
    -x -a '(lockstep_completion)'"""
COMPLETION_SCRIPTS = {"install=bash": BASH, "install=zsh": BASH, "install=fish": FISH}


def tasks_as_text() -> str:
    return "\n".join(f"  {name:<10}{task_summary(name)}" for name in task_names())


def keys_as_text() -> str:
    text = "\n\n".join(
        "\n".join(
            f"  {keys.spell(key.name, _default(key))}\n{WRAPPER.fill(key.description)}"
            for key in members
        )
        for members in _by_section().values()
    )
    return text.replace("$", "$$")  # Hydra's help is a string.Template


def keys_as_markdown() -> str:
    lines = [
        "# Keys",
        "",
        "Every config key, as `--help` lists them. `make docs` generates this page from the "
        "schema.",
    ]
    for section, members in _by_section().items():
        if section:
            lines += ["", f"## {section}", "", f"{Config.model_fields[section].description}."]
        lines += ["", "| Key | Default | Meaning |", "|---|---|---|"]
        lines += [
            f"| `{k.name}` | `{keys.spell('', _default(k))[1:]}` | {k.description} |"
            for k in members
        ]
    return "\n".join(lines)


def pose_as_script() -> None:
    """Hydra completes only a script's arguments, so pretend to be `python runner.py`."""
    sys.argv[0] = "runner.py"
    if line := os.environ.get("COMP_LINE"):
        os.environ["COMP_LINE"] = re.sub(r"^\s*\S+\s+-m\s+runner\b", "python runner.py", line)


def print_completion_script(overrides: Sequence[str]) -> None:
    for override in filter(COMPLETION_SCRIPTS.__contains__, overrides):
        print(COMPLETION_SCRIPTS[override])


def _default(key: Declaration) -> object:
    return "outputs/DATE_TIME_ID" if key.name == "run_dir" else key.default


def _by_section() -> dict[str, list[Declaration]]:
    sections: dict[str, list[Declaration]] = {}
    for key in keys.DECLARED.values():
        sections.setdefault(key.name.partition(".")[0] if "." in key.name else "", []).append(key)
    return sections


if __name__ == "__main__":
    print(keys_as_markdown())
