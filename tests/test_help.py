import shlex

import pytest

from elbowroom import cli


def test_with_no_arguments_it_prints_the_help(elbowroom):
    job = elbowroom()
    assert (job.returncode, job.stderr) == (0, "") and job.stdout == elbowroom("--help").stdout


def test_help_before_a_command_is_that_commands_help(elbowroom):
    job = elbowroom("help", "run")
    assert (job.returncode, job.stdout) == (0, elbowroom("run", "--help").stdout) and "--spill" in job.stdout


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["python", "train.py", "a b"], "elbowroom run -- python train.py 'a b'"),
        (["--", "./train.sh"], "elbowroom run -- ./train.sh"),
        (["stauts"], "did you mean `elbowroom status`?"),
    ],
)
def test_a_job_or_a_typo_in_place_of_a_command_gets_the_right_one(elbowroom, arguments, advice):
    job = elbowroom(*arguments)
    assert job.returncode == 2 and job.stderr.strip().endswith(advice)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_an_example_that_it_accepts(command, capsys):
    with pytest.raises(SystemExit):
        cli.main([command, "--help"])
    program, *arguments = shlex.split(capsys.readouterr().out.partition("example:")[2])
    assert program == "elbowroom" and cli._parser(command).parse_args(arguments).handler.__module__.endswith(command)
