#!/bin/sh
# Installs skyhop away from this checkout, and runs the demo with it, as `nobody` when started by root.
# Usage: check-install.sh [wheel|git] [pip|uv] [PYTHON]. `git` takes the last commit; PYTHON must be one that
# any user may run.
set -eu

source=${1:-wheel} installer=${2:-pip} python=${3:-python3}
top=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d /tmp/skyhop-install.XXXXXX)
trap 'rm -rf "$scratch"' EXIT
cp -R "$top/examples" "$scratch"
cd "$scratch"

if [ "$source" = git ]; then
    package=git+file://$top # with a name in front, an older pip refuses a URL that has no host
else
    "$top/.venv/bin/python" -m pip wheel -qq --disable-pip-version-check --no-deps --wheel-dir . "$top"
    package=$(echo ./skyhop-*.whl)
    # Scripts, pages and charts are files beside the code, which a build setting could leave out.
    "$top/.venv/bin/python" -m zipfile -e "$package" unpacked
    git -C "$top/src" ls-files | while read -r file; do
        [ -e "unpacked/$file" ] || { echo "The wheel lacks $file." >&2 && exit 1; }
    done
fi

"$python" -m venv --without-pip venv
if [ "$installer" = uv ]; then
    "${UV:-uv}" pip install -q --link-mode copy --python venv "$package"
else
    "$top/.venv/bin/python" -m pip --python venv install -qq --disable-pip-version-check --no-compile "$package"
fi

mkdir home
set -- env -i HOME="$scratch/home" PATH="$scratch/venv/bin:/usr/bin:/bin" sh examples/demo.sh
if [ "$(id -u)" = 0 ]; then
    chown -R nobody "$scratch"
    set -- setpriv --reuid nobody --regid nogroup --clear-groups "$@"
fi
"$@" >demo.log 2>&1 || { cat demo.log && exit 1; }
if ! grep -q 'pi is about' demo.log || grep -qE 'Warning|Traceback' demo.log; then cat demo.log && exit 1; fi
echo "The demo runs from the $source, installed by $installer on $(venv/bin/python --version)."
