# Bash reads this before a job's shell file, and before each script that it starts.
# A line such as `export PYTHONPATH=.` would lose our hook, so that is put back before each command.
{
  # shellcheck disable=SC1090
  [ -z "${HPCJOBS_BASH_ENV-}" ] || [ -n "${hpcjobs_has_read-}" ] || { hpcjobs_has_read=1 && . "$HPCJOBS_BASH_ENV"; }

  hpcjobs_hook() {
    case ":${PYTHONPATH-}" in
      ":$HPCJOBS_HOOK" | ":$HPCJOBS_HOOK:"*) ;;
      *) PYTHONPATH=$HPCJOBS_HOOK${PYTHONPATH:+:$PYTHONPATH} ;;
    esac
    case "${PATH-}" in
      "$HPCJOBS_BIN:"*) ;;
      *) PATH=$HPCJOBS_BIN:${PATH//"$HPCJOBS_BIN:"/} ;;
    esac
    export PYTHONPATH
  }

  hpcjobs_before_command() {
    local name word program=
    hpcjobs_hook
    # Two passes of a loop may run the same line, and the shell may leave one out after an interruption.
    case "$BASH_COMMAND" in
      "for "* | "(("*"++"*)
        name=${BASH_COMMAND#for } && name=${name#"${name%%[A-Za-z_]*}"} && name=${name%%[!A-Za-z0-9_]*}
        case " ${hpcjobs_loops-} " in *" $name "*) ;; *) hpcjobs_loops="${hpcjobs_loops-} $name" ;; esac
        ;;
    esac
    local IFS=' '
    for name in ${hpcjobs_loops-}; do
      export "HPCJOBS_LOOP_$name=${!name-}"
    done
    # `PYTHONPATH=. python` sets it after this has run. So for that one line the program is a function.
    case "$BASH_COMMAND" in
      *PYTHONPATH=*" "*) ;;
      *) return 0 ;;
    esac
    local -a words
    read -r -a words <<<"$BASH_COMMAND"
    for word in "${words[@]}"; do
      case "$word" in [A-Za-z_]*=*) ;; *) program=$word && break ;; esac
    done
    case "$program" in "" | *[!A-Za-z0-9_./-]*) return 0 ;; esac
    [ "$(type -t "$program")" != file ] ||
      eval "function $program { unset -f $program; hpcjobs_hook; command $program \"\$@\"; }"
    return 0
  }

  if [ -n "${HPCJOBS_HOOK-}" ]; then
    for hpcjobs_program in ${HPCJOBS_REAL-}; do
      [ -o posix ] || eval "function $hpcjobs_program { \"\$HPCJOBS_BIN/${hpcjobs_program##*/}\" \"\$@\"; }"
    done
    trap '{ hpcjobs_before_command "$_"; } 2>/dev/null' DEBUG
    set -o functrace
  fi
} 2>/dev/null
