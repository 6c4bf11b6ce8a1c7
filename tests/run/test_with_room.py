"""With room to spare, ordinary programs do under the guard just what they do without it."""

import os
import sys
from pathlib import Path

import pytest

SCRIPTS = {
    "files": """
        mkdir -p a/b; seq 99999 > a/model.1.pt; ln a/model.1.pt a/hard; ln -s hard a/soft; cp -a a c; mv c d
        truncate -s 1G sparse; cp sparse copy; sed -i s/1/x/ d/hard; tar czf a.tgz a; rm -r a; tar xzf a.tgz
        find a d copy -printf '%p %y %n %m\\n' | sort; cat a/soft d/soft | cksum; du -k copy
    """,
    "git": """
        git init -q .; seq 9999 > model.1.pt; git add .; git -c user.name=a -c user.email=a@b commit -qm a
        git gc -q; git clone -q . copy; git fsck; git status -s; git rev-parse 'HEAD^{tree}'
    """,
    "the environment": "env | grep -v '^ELBOWROOM\\|^LD_PRELOAD\\|^PWD\\|^OLDPWD' | sort; ulimit -a; ls /proc/self/fd",
    "PYTHONPATH": """
        echo 'import os; print(os.environ.get("PYTHONPATH"))' > here.py; mkdir bin; echo 'import here' > bin/main.py
        PYTHONPATH=$PYTHONPATH:/nowhere "$PYTHON" bin/main.py; PYTHONPATH=${PYTHONPATH:-.} "$PYTHON" bin/main.py
        "$PYTHON" here.py
    """,
    "libc": 'cc -w "$SOURCE" -o program 2> /dev/null; ./program signals; ./program filter; ./program strict',
}


@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.quick
def test_it_ends_as_it_does_unguarded(elbowroom, tmp_path, monkeypatch, name):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    command = ["sh", "-ec", SCRIPTS[name]]
    variables = {"PYTHON": sys.executable, "SOURCE": Path(__file__).with_name("ordinary.c")}
    for folder in ("bare", "guarded"):
        os.mkdir(tmp_path / folder)
    bare = elbowroom.spawn(command, cwd=tmp_path / "bare", env=variables).wait()
    guarded = elbowroom("run", "--", *command, cwd=tmp_path / "guarded", env=variables)
    assert bare.returncode == 0 and bare.stdout, bare
    assert (guarded.returncode, guarded.stdout, guarded.stderr) == (0, bare.stdout, bare.stderr)


def test_the_hooks_reach_a_python_whose_path_the_job_has_replaced(elbowroom):
    source = "import sys; print('_elbowroom_injob' in sys.modules)"
    assert elbowroom("run", "--", "env", "PYTHONPATH=/nowhere", sys.executable, "-c", source).stdout == "True\n"
