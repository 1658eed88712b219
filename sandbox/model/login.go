package model

// Login describes a session such as an SSH server gives: by default, the user's login shell.
type Login struct {
	Command  string // for the user's shell to run instead
	SFTP     bool   // serve SFTP on stdin and stdout instead
	User     string // as in Command
	Env      map[string]string
	Terminal *TerminalSize
}
