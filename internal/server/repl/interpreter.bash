# The guest's side of package repl, for bash 4 and later. A cell is sourced at the top
# level, so that what it declares stays, and the names here keep out of its way.

_snapd_send() { printf '%s%s\n%s\n' "${_snapd_words[2]}" "$1" "${_snapd_words[2]}" >&4; }
_snapd_mark() { printf %s "$1" >&5; printf %s "$1" >&4; }

_snapd_read() {
	local line= i name
	until [[ $line == *,! ]]; do # its sender may have been cut off
		IFS= read -r -u 3 line || exit 0
	done
	IFS=, read -r -a _snapd_words <<<"${line%!}"
	for i in "${!_snapd_words[@]}"; do
		printf -v "_snapd_words[$i]" %b "${_snapd_words[i]//%/\\x}"
	done
	_snapd_undo=
	for ((i = 4; i < ${#_snapd_words[@]}; i += 2)); do
		name=${_snapd_words[i]}
		[[ $name =~ ^[A-Za-z_][A-Za-z0-9_]*$ ]] || continue # bash has no other variables
		_snapd_undo+="unset $name; $(declare -p "$name" 2>/dev/null || :)"$'\n'
		declare -gx "$name=${_snapd_words[i + 1]}"
	done
}

_snapd_count=0
while trap '' INT; _snapd_read; do
	# After an interrupt, each function returns before its next command, and then the cell does.
	trap 'set -T; trap "[[ -z \${BASH_SOURCE-} ]] || return 130" DEBUG' INT
	_snapd_mark "${_snapd_words[0]}"
	[[ -z ${_snapd_words[3]} ]] || _snapd_send "{\"count\": $((++_snapd_count))}"
	for _ in once; do # for a stray break or continue
		. /proc/self/fd/9 9<<<"${_snapd_words[3]}" 3<&- 4>&- 5>&-
	done
	_snapd_status=$?
	trap '' INT
	trap - DEBUG
	((_snapd_status == 0)) || _snapd_send "{\"error\": {\"name\": \"ExitStatus\", \"value\": \"$_snapd_status\"}}"
	eval "$_snapd_undo"
	_snapd_mark "${_snapd_words[1]}"
done
