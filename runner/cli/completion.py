"""Tab completion for `python -m runner`. Hydra's own expects a script or an executable."""

import os
import re
import sys
from collections.abc import Sequence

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

SCRIPTS = {"install=bash": BASH, "install=zsh": BASH, "install=fish": FISH}


def pose_as_script() -> None:
    """Make the command, and the line that is being completed, look like `python runner.py`."""
    sys.argv[0] = "runner.py"
    if line := os.environ.get("COMP_LINE"):
        os.environ["COMP_LINE"] = re.sub(r"^\s*\S+\s+-m\s+runner\b", "python runner.py", line)


def print_script(overrides: Sequence[str]) -> None:
    for override in filter(SCRIPTS.__contains__, overrides):
        print(SCRIPTS[override])
