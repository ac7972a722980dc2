# Sourced by the other scripts. Moves to the root of the checkout and defines `install_extra`.
# PYTHON names the interpreter that creates .venv; an existing .venv is reused, with the PyTorch that it has.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
python="$PWD/.venv/bin/python"

create_venv() {
    local base="${PYTHON:-python3}"
    if ! "$base" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "graphreplay needs Python 3.11 or newer, which $base is not. Set PYTHON to one that is." >&2
        exit 1
    fi
    "$base" -m venv .venv
}

# install_extra NAME: make sure that .venv holds this checkout and that extra of pyproject.toml.
install_extra() {
    local stamp=".venv/installed-$1.toml"
    if cmp -s pyproject.toml "$stamp"; then
        return
    fi
    echo "Installing graphreplay[$1] into .venv ..." >&2
    [ -x .venv/bin/pip ] || create_venv
    if ! "$python" -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("torch"))'; then
        # First and pinned, so that pip keeps the release that CI tests instead of fetching the newest.
        "$python" -m pip install --quiet torch==2.13.0
    fi
    "$python" -m pip install --quiet --editable ".[$1]"
    cp pyproject.toml "$stamp"
}
