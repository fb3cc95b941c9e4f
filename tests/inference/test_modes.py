import io
import json
import sys

import pytest

from runner.__main__ import main
from runner.inference import modes
from tests.support import refusal
from tests.support.generation import generate, rows_of


def command(run, *overrides):
    return ["task=generate", f"checkpoint.load={run}", "generate.max_tokens=8", *overrides]


def test_a_prompt_prints_itself_and_its_continuation_alone(run, tmp_path, capfd):
    [row] = generate(tmp_path, run, ["def main():"], "generate.max_tokens=8")
    capfd.readouterr()
    assert main(command(run, "generate.prompt=def main():")) == 0
    assert capfd.readouterr().out == f"def main():{row['text']}\n"


def test_unconditional_samples_differ_and_have_no_prompt(run, tmp_path):
    out = tmp_path / "new" / "samples.jsonl"
    asked = "generate.mode=unconditional", "generate.num_samples=5", f"generate.output={out}"
    assert main(command(run, *asked)) == 0
    rows = rows_of(out)
    assert len({row["text"] for row in rows}) == 5
    assert all(row.keys() == {"text", "length", "finished"} for row in rows)


def test_a_stop_string_ends_a_text_and_is_left_out(run, tmp_path):
    [whole] = generate(tmp_path, run, ["a"], "generate.max_tokens=60")
    stop = next(character for character in whole["text"][3:] if character.isalpha())
    [cut] = generate(tmp_path, run, ["a"], "generate.max_tokens=60", f"generate.stop=['{stop}']")
    assert cut["text"] == whole["text"].partition(stop)[0]
    assert cut["finished"] and cut["length"] < whole["length"]


@pytest.mark.parametrize("ending", ["", "stop\r\nunread\n"])
def test_interactive_continues_until_stop_or_the_end(run, tmp_path, capfd, monkeypatch, ending):
    rows = generate(tmp_path, run, ["one", "stop it"], "generate.max_tokens=8")
    typed = f"one\r\n{'x' * 200}\nstop it\n{ending}".encode("utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), newline="\n"))
    capfd.readouterr()
    assert main(command(run, "generate.mode=interactive")) == 2
    said = capfd.readouterr()
    assert said.out == "".join(f"{row['text']}\n" for row in rows)
    assert "line 2 is skipped" in said.err and "1 line(s) of the input got no answer" in said.err


def test_at_a_terminal_a_skipped_line_is_no_failure(run, capfd, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"{'x' * 200}\none\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert main(command(run, "generate.mode=interactive")) == 0
    assert "line 1 is skipped" in capfd.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        "café\n\nlast".encode(),
        "café\r\n\r\nlast\r\n\r\n".encode("utf-8-sig"),
        "café\r\n\r\nlast\r\n".encode("utf-16"),
        '{"prompt": "café"}\r\n\r\n{"text": ""}\r\n"last"'.encode("utf-8-sig"),
    ],
)
def test_every_line_gets_its_output_however_the_file_was_saved(run, tmp_path, content):
    (file := tmp_path / "prompts.txt").write_bytes(content)
    assert main(command(run, "generate.mode=file", f"generate.input={file}")) == 0
    assert [row["prompt"] for row in rows_of(f"{file}.out")] == ["café", "", "last"]


@pytest.mark.parametrize("name", ["prompts.csv", "prompts"])
def test_a_table_is_read_as_lines_only_if_its_name_says_text(run, tmp_path, capfd, name):
    (file := tmp_path / name).write_text("id,prompt\n1,a\n")
    asked = command(run, "generate.mode=file")
    assert f"{name} looks like a table" in refusal(capfd, *asked, f"generate.input={file}")
    assert main([*asked, f"generate.input={file.rename(tmp_path / 'a.txt')}"]) == 0
    assert [row["prompt"] for row in rows_of(tmp_path / "a.txt.out")] == ["id,prompt", "1,a"]


def test_a_default_output_replaces_no_file(run, tmp_path, capfd):
    (file := tmp_path / "a.txt").write_text("one\n")
    (tmp_path / "a.txt.out").write_text("earlier")
    for number in (2, 3):
        assert main(command(run, "generate.mode=file", f"generate.input={file}")) == 0
        assert f"wrote {file}.{number}.out" in capfd.readouterr().err
        assert [row["prompt"] for row in rows_of(f"{file}.{number}.out")] == ["one"]
    assert (tmp_path / "a.txt.out").read_text() == "earlier"


def test_each_point_of_a_sweep_has_its_own_output(run, tmp_path):
    (file := tmp_path / "a.txt").write_text("one\n")
    asked = command(run, "generate.mode=file", f"generate.input={file}", "generate.logprobs=true")
    assert main(["-m", *asked, "seed=1,2", f"run_dir={tmp_path}/sweep"]) == 0
    assert not list(tmp_path.glob("*.out"))
    swept = [rows_of(tmp_path / f"sweep/seed-{seed}/generated.out") for seed in (1, 2)]
    assert swept[0] != swept[1]
    assert swept[1] == generate(tmp_path, run, ["one"], "generate.max_tokens=8", "seed=2")


def test_lines_are_written_as_they_are_done(run, tmp_path, monkeypatch, capfd):
    written, output_line = [], modes._output_line

    def watched(*arguments):
        written.append(len(rows_of(tmp_path / "prompts.jsonl.out")))
        return output_line(*arguments)

    monkeypatch.setattr(modes, "_output_line", watched)
    generate(tmp_path, run, ["a", "b\u2028", "c"], "generate.batch_size=1")
    assert written == [0, 1, 2]
    assert "completed 3/3" in capfd.readouterr().err


def test_bad_lines_are_named_and_nothing_is_written(run, tmp_path, capfd):
    lines = ['"fine"', "", "{broken", '{"prompt": 3}', json.dumps("x" * 97), '"\\ud800"']
    (file := tmp_path / "in.jsonl").write_text("\n".join(lines))
    (out := tmp_path / "in.jsonl.out").write_text("earlier")
    message = refusal(capfd, *command(run, "generate.mode=file", f"generate.input={file}"))
    for fault in (
        "3: it isn't JSON",
        '4: "prompt" is 3, not a prompt',
        "5: the prompt has 97",
        "6: character",
    ):
        assert f"line {fault}" in message
    assert out.read_text() == "earlier"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "needs generate.prompt"),
        (f"generate.prompt={'x' * 97}", "generate.prompt: the prompt has 97 tokens"),
        ("generate.mode=file", "needs a file in generate.input"),
        ("generate.mode=file generate.input={0}/absent", "no such file"),
        ("generate.mode=file generate.input={0}/empty", "is empty"),
        ("generate.mode=response generate.input={0}/empty", "generate.examples"),
        ("generate.mode=file generate.input={0}/empty generate.output={0}/empty", "overwrite"),
        ("generate.prompt=a generate.output={0}", "is a folder"),
        ("generate.prompt=a generate.top_p=2", "generate.top_p"),
    ],
)
def test_bad_config_is_refused(run, tmp_path, capfd, overrides, expected):
    (tmp_path / "empty").touch()
    assert expected in refusal(capfd, *command(run, *overrides.format(tmp_path).split()))


def test_random_weights_are_never_used(capfd):
    assert "needs weights" in refusal(capfd, "task=generate", "generate.prompt=a")
