#!/usr/bin/env bash
# Puts the missing tools that check deploy/ and the workflow in .cache/tools/bin. It needs no root.
set -euo pipefail
cd "$(dirname "$0")/.."
tools=$PWD/.cache/tools
PATH=$tools/bin:$PATH
mkdir -p "$tools/bin"
have() { command -v "$1" >/dev/null; }

from_conda_forge() {
  local conda program
  for conda in micromamba mamba conda; do
    have $conda || continue
    rm -rf "$tools/conda"
    $conda create -q -y -p "$tools/conda" --override-channels -c conda-forge \
      actionlint docker-compose kubernetes-client >/dev/null || continue
    for program in actionlint docker-compose kubectl; do
      ln -sf "../conda/bin/$program" "$tools/bin/$program"
    done
    return
  done
}

# conda-forge's Prometheus comes without promtool. Installing Debian's would start a server, so unpack it.
promtool_from_apt() (
  have apt-get || return 0
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  mkdir -p lists/partial
  apt=(apt-get -qq -o "Dir::State::Lists=$scratch/lists" -o "Dir::Cache=$scratch" -o APT::Sandbox::User=root)
  "${apt[@]}" update
  "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus # before Debian 13
  dpkg-deb -x ./*.deb unpacked
  cp unpacked/usr/bin/promtool "$tools/bin/"
)

have_compose() { have docker-compose || docker compose version >/dev/null 2>&1; }

{ have actionlint && have kubectl && have_compose; } || from_conda_forge
have promtool || promtool_from_apt
if ! { have actionlint && have kubectl && have_compose && have promtool; }; then
  echo "Checking deploy/ needs actionlint, kubectl, docker compose and promtool. Put them on PATH," >&2
  echo "or run $0 on Debian or Ubuntu with micromamba or conda installed." >&2
  exit 1
fi
