// Package fakevm is a vmm.Host whose VMs are goroutines. They speak the real guest protocol
// over connections in memory, and run in a testing/synctest bubble as well as outside one.
//
// A [Host] is a machine, and a [Daemon] is one process's handle on it:
//
//	host := &fakevm.Host{Name: "a"}
//	defer host.PowerOff()
//	manager, err := sandbox.Open(ctx, store, host.NewDaemon(), sandbox.Options{})
//
// A guest keeps its state where a real one does. Its root disk is vmm.DiskFile, which gets
// a write only once the guest syncs it. All else is in its memory. Workspaces and
// buckets are reached by FUSE requests, with no cache. There are no symlinks or permissions.
//
// The files of a VM are served, unless [Host.WholeFiles] is set. Each sync then also reads the
// disks and a page of the saved memory, and waits for as long as no daemon offers them.
//
// # Scripts
//
// A job runs one command, or with "sh -c" or "/bin/bash -l -c" several that are separated by ";" or a newline.
// Words are separated by spaces, and $NAME is a variable. A command that fails ends the
// job with status 1. Each command is one step, which a freeze waits for.
//
//	echo WORDS          print a line
//	warn WORDS          print a line on stderr
//	flood N             print N bytes
//	exit N              end with a status
//	sleep SECONDS       wait; time does not count while the jobs are frozen
//	cat [PATH...]       print files, or copy stdin until it ends
//	read NAME           put a line of stdin into a variable
//	set NAME WORD       set a variable
//	write PATH WORDS    replace a file's content with a line
//	append PATH WORDS   add a line to a file
//	open PATH           keep a file open for appending, until the job ends
//	put WORDS           add a line to each file that the job keeps open
//	sync [PATH...]      fsync files, or else the open files and the root disk
//	mkdir PATH, rm PATH, ls PATH
//	fill PATH           make a file that takes all the free space of the root disk
//	dirty N             write bytes that cannot be compressed to the same first N pages of the heap
//	touch               read and check all the memory; the whole VM waits for that
//	hostname, pwd, id   print the host name, the directory, or UID:GID
//	size                print the terminal's rows and columns
//	tick LABEL          add one to $ticks, and call Host.OnTick
//	loop                repeat the rest of the script for ever; the rest must wait somewhere
//	trap                ignore every signal but SIGKILL
//	oom [child]         be killed for lack of memory, or have a child killed
//	httpd PORT          answer HTTP with the host name, the method and the target, until killed
//	connect HOST PORT   connect through the host, and print all that arrives
//	python3, node       be an interpreter for package repl, whose language is these scripts
//	event JSON          send an event of the cell that an interpreter runs
package fakevm
