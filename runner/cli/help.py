"""The reference of tasks and keys, for `--help` and for docs/keys.md.

`python -m runner.cli.help > docs/keys.md` writes that page.
"""

import textwrap

from runner.config import keys
from runner.config.declarations import Declaration, declarations
from runner.config.schema import Config
from runner.tasks import task_names, task_summary

WIDTH, INDENT = 100, " " * 6


def tasks_as_text() -> str:
    return "\n".join(f"  {name:<10}{task_summary(name)}" for name in task_names())


def keys_as_text() -> str:
    text = "\n\n".join(
        "\n".join(
            f"  {keys.spell(key.name, _default(key))}\n"
            + textwrap.fill(
                key.description,
                WIDTH,
                initial_indent=INDENT,
                subsequent_indent=INDENT,
                break_on_hyphens=False,
            )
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


def _default(key: Declaration) -> object:
    return "outputs/DATE_TIME_ID" if key.name == "run_dir" else key.default


def _by_section() -> dict[str, list[Declaration]]:
    sections: dict[str, list[Declaration]] = {}
    for key in declarations(Config):
        sections.setdefault(key.name.partition(".")[0] if "." in key.name else "", []).append(key)
    return sections


if __name__ == "__main__":
    print(keys_as_markdown())
