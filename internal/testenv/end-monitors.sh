# Waits for the end of its input, and then kills the processes that work beneath
# the directory $1. That is how a test's VMs end even if the test is killed: they
# outlive their daemon, and run in its state directory.
: "${1:?name a state directory}"
read -r _

# A daemon that is just dying may start one more.
for _ in 1 2 3 4 5 6 7 8 9 10; do
	pids=$(find /proc/[0-9]*/cwd -maxdepth 0 -printf '%h %l\n' 2>/dev/null | while read -r process dir; do
		case $dir in "$1"/*) echo "${process#/proc/}" ;; esac
	done)
	[ -n "$pids" ] || exit 0
	kill -KILL $pids 2>/dev/null
	sleep 0.1
done
