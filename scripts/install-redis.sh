#!/bin/sh
# Makes sure that there is a Redis or Valkey server to start, or prints the command that installs one.
set -eu
have() { command -v "$1" >/dev/null 2>&1; }

if have redis-server || have valkey-server; then
  exit 0
fi
# conda-forge's build needs no root and starts no system service, so it comes first.
for conda in micromamba mamba conda; do
  if have $conda && $conda create -q -y -p "$PWD/.cache/redis" --override-channels -c conda-forge redis-server; then
    exit 0
  fi
done
if have apt-get; then
  install="apt-get update -qq && apt-get install -y -qq redis-server"
elif have dnf; then
  install="dnf install -y valkey"
elif have apk; then
  install="apk add redis"
elif have brew; then
  exec brew install valkey
else
  echo "There is no redis-server or valkey-server on PATH. Install version 7 or later of either." >&2
  exit 1
fi
if [ "$(id -u)" = 0 ]; then
  exec sh -c "$install"
fi
printf 'There is no redis-server or valkey-server on PATH. Run this, and then make again:\n\n  sudo sh -c "%s"\n\n' "$install" >&2
exit 1
