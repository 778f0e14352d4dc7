#!/usr/bin/env bash
# Sets up and starts every worker of a Cloud TPU VM slice, through gcloud.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

usage() {
  cat >&2 <<'USAGE'
Usage: launch/tpu.sh --name=TPU --zone=ZONE [--project=PROJECT] [--dry_run] ACTION

  create FLAG...            Make the slice. Flags go to gcloud: --accelerator-type=TYPE --version=RUNTIME [--spot]
  setup                     Copy this checkout, less what git ignores, to ~/gru_research on every worker, and install it
  start train|sweep FLAG... Start gru-research on every worker, in the background. It needs --workdir=gs://...
  logs                      Show the end of each worker's log
  stop                      Make the workers save together and stop
  delete                    Delete the slice

--dry_run prints the commands and runs none.
USAGE
  exit 1
}

fail() { echo "launch/tpu.sh: $1" >&2; exit 1; }

# Single quotes mean the same in every shell that a worker may log in with, unlike what printf %q writes.
quote() {
  local word words=() escaped="'\\''"
  for word; do
    if [[ $word =~ ^[A-Za-z0-9_./:=,@+-]+$ ]]; then words+=("$word"); else words+=("'${word//\'/"$escaped"}'"); fi
  done
  printf '%s\n' "${words[*]}"
}

run() { if [ -n "$dry_run" ]; then quote "$@"; else "$@"; fi; }
tpu() { run gcloud compute tpus tpu-vm "$@" --zone="$zone" ${project:+"--project=$project"}; }
everywhere() { tpu ssh "$name" --worker=all --command="$1"; }

name='' zone='' project='' dry_run='' arguments=()
for argument; do
  if [ "$argument" = --dry_run ]; then
    dry_run=yes
  elif [ ${#arguments[@]} -gt 0 ]; then
    arguments+=("$argument")
  else
    case $argument in
      --name=*) name=${argument#*=} ;;
      --zone=*) zone=${argument#*=} ;;
      --project=*) project=${argument#*=} ;;
      -*) usage ;;
      *) arguments=("$argument") ;;
    esac
  fi
done
if [ -z "$name" ] || [ -z "$zone" ] || [ ${#arguments[@]} -eq 0 ]; then usage; fi
[[ $name =~ ^[a-z][a-z0-9-]*$ ]] || fail "a TPU's name has lower-case letters, digits and hyphens, unlike '$name'."
[ -n "$dry_run" ] || command -v gcloud >/dev/null || fail "gcloud is not installed."
action=${arguments[0]}
set -- "${arguments[@]}"
shift
case $action in create | start) ;; *) [ $# -eq 0 ] || usage ;; esac

case $action in
  create)
    tpu create "$name" "$@"
    ;;
  setup)
    folder=$(mktemp -d)
    trap 'rm -r "$folder"' EXIT
    # shellcheck disable=SC2016
    run bash -o pipefail -c 'cd "$0" && git ls-files -z --cached --others --exclude-standard | tar -czf "$1" --null -T -' \
      "$root" "$folder/gru_research.tar.gz"
    tpu scp "$folder/gru_research.tar.gz" "$name:" --worker=all
    # TPU images come with a Python that is too old, so uv fetches one.
    everywhere "mkdir -p gru_research && tar -xzf gru_research.tar.gz -C gru_research && cd gru_research \
&& python3 -m pip install --quiet --upgrade --target .uv uv && .uv/bin/uv venv --quiet --allow-existing --python $python_version \
&& .uv/bin/uv pip install --quiet --editable '.[tpu,gcs]'"
    ;;
  start)
    [[ ${1:-} =~ ^(train|sweep)$ ]] || usage
    bucket=''
    for argument; do
      case $argument in --workdir=gs://?*) bucket=yes ;; --workdir=*) bucket='' ;; esac
    done
    [ -n "$bucket" ] || fail "the workers share no disk, so start needs --workdir=gs://BUCKET/FOLDER."
    command=$(quote .venv/bin/python -m gru_research "$@" --cluster=tpu)
    # The job inherits the lock on tpu.lock, and so holds it for as long as it lives.
    everywhere "cd gru_research && exec 9>>tpu.lock && { flock -n 9 || { echo 'A job is running.' >&2; exit 1; }; } \
&& { nohup $command >>tpu.log 2>&1 </dev/null & echo \$! >tpu.pid; }"
    ;;
  logs)
    everywhere "tail -n 20 gru_research/tpu.log"
    ;;
  stop)
    # If the lock is free the job has ended, and its process id may belong to something else by now.
    everywhere "cd gru_research && { flock -n tpu.lock true || kill -TERM \$(cat tpu.pid); } && flock tpu.lock true"
    ;;
  delete)
    tpu delete "$name"
    ;;
  *) usage ;;
esac
