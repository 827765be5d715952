# For mkdir, ln, cp and mv, which fail or nest when what they have made in an earlier attempt is still there.
# The stand-in that reads this has set name, real, record and aside.
# shellcheck shell=sh disable=SC2154
for last; do :; done
line="$PWD $name $*"
own="$record/$HPCJOBS_ATTEMPT-${SLURMD_NODENAME-}"
case "$name ${HPCJOBS_JOB:+job}${HPCJOBS_PARENT_RANK-} $*" in
  *"
"* | "mkdir job -p "*) exec "$real" "$@" ;;
  "$name job "?*) ;;
  *) exec "$real" "$@" ;;
esac

if [ ! -e "$last" ] && [ ! -L "$last" ]; then
  "$real" "$@" || exit
  if [ "$name" = ln ] || [ -d "$last" ]; then printf '%s\n' "$line" 2>/dev/null >>"$own"; fi
  exit 0
fi
if ! grep -qsxF -- "$line" "$record"/* || grep -qsxF -- "$line" "$own"; then exec "$real" "$@"; fi

printf '%s\n' "$line" 2>/dev/null >>"$own"
case "$name" in
  mkdir) exec "$real" -p "$@" ;;
  ln) exec "$real" -fT "$@" ;;
  cp) exec "$real" -T "$@" ;;
esac
before= source=
for word; do source=$before before=$word; done
[ -e "$source" ] || exit 0 # it has been moved already
mkdir -p "$aside/attempt-$HPCJOBS_ATTEMPT/$$" && "$real" -- "$last" "$aside/attempt-$HPCJOBS_ATTEMPT/$$/" || exit
exec "$real" "$@"
